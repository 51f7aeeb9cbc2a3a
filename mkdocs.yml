site_name: cbmsweep
strict: true
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            preload_modules: [cbmcore, analysis]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            show_if_no_docstring: true
            inherited_members: true
            members: false
            members_order: source
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
hooks: [docs/formulas.py]
exclude_docs: "*.py"
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
nav:
  - Home: index.md
  - tutorial.md
  - Recipes:
      - recipes/own-data.md
      - recipes/published-data.md
      - recipes/medical-images.md
      - recipes/several-inputs.md
      - recipes/people.md
      - recipes/few-labels.md
      - recipes/fewest-questions.md
      - recipes/study.md
      - recipes/ablation.md
      - recipes/fine-tuning.md
      - recipes/own-model.md
      - recipes/own-policy.md
      - recipes/own-encoder.md
      - recipes/debugging.md
      - recipes/tables-and-plots.md
      - recipes/cluster.md
      - recipes/benchmark.md
      - recipes/matryoshka-paper.md
      - recipes/minimal-paper.md
      - recipes/export.md
      - recipes/model-in-use.md
      - recipes/labelling.md
      - recipes/maps.md
      - recipes/errors.md
  - Results:
      - results.md
      - leaderboard.md
      - performance.md
      - limits.md
  - Reference:
      - glossary.md
      - reference/commands.md
      - reference/python.md
      - reference/keys.md
      - reference/models.md
      - reference/policies.md
      - reference/metrics.md
      - reference/datasets.md
      - reference/descriptions.md
      - reference/report.md
      - reference/store.md
      - reference/running.md
      - reference/architecture.md
