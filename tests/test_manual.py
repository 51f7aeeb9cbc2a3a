"""The manual's commands and code work as written, and its reference is that of the code.

A block with a `title` is saved under that name. One after `<!-- not run: WHY -->` needs a cloud or a download.
A block in the language `output` must have been printed by the blocks above it. Sweeps run at the smoke preset here, so
the figures of a block after `<!-- figures vary -->` aren't compared. The commands after `<!-- fails -->` exit with 1.
"""

import io
import re
import runpy
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import import_module

import pytest
from typer.testing import CliRunner

from analysis.report import command as report
from cbmcore.built_in import MODELS
from cbmcore.config.registry import REGISTRIES, is_builtin
from cbmcore.evaluation.about import OF_POLICIES
from cbmcore.evaluation.policies.policy import POLICIES
from sweeps.cli import run
from sweeps.cli.app import app
from sweeps.engine.planning.source_text import OUR_PACKAGES
from tools import reference

from support import ROOT, sweep_here

DOCS = ROOT / "docs"
BLOCK = re.compile(r'(<!-- .* -->\n)?^```(\w*)(?: title="(.*)")?\n((?s:.*?))^```$', re.MULTILINE)


def sweep_at_smoke(file, options, sweep=run.sweep):
    """The runs are trained in this process. The real command then finds them done, and so needs no Ray."""
    options = options.changed(preset="smoke")
    if not options.dry_run and not options.debug:
        flags = {name: value for name, value in vars(options).items() if name not in ("out", "preset")}
        sweep_here(replace(file, from_python=False), options.out or f"results/{file.name}", **flags)
    return sweep(file, options)


def obey(line, fails):
    match shlex.split(line, comments=True):
        case ["cbmsweep", *arguments]:
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == int(fails), f"{line}\n{result.output}"
            print(result.output)
        case ["python", "-m", "analysis.report", *arguments]:
            assert report.main(arguments) == 0
        case ["python", script]:
            runpy.run_path(script, run_name="__main__")
        case _:
            pytest.fail(f"No test runs this: {line}")


def lines_not_in(printed, promised, figures_vary):
    def comparable(text):
        text = re.sub(r"-?\d+([.,]\d+)*( ± [\d.]+)?", "N", text) if figures_vary else text
        return " ".join(text.split())

    return [line for line in promised.splitlines() if comparable(line.removesuffix("...")) not in comparable(printed)]


def follow(page, folder):
    modules, names = set(sys.modules), {}
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        patch.setattr(run, "sweep", sweep_at_smoke)
        for registry in REGISTRIES.values():
            patch.setattr(registry, "entries", dict(registry.entries))
        for comment, language, title, text in BLOCK.findall(page.read_text("utf-8")):
            skipped = "not run" in comment
            if title:
                (folder / title).write_text(text)
            elif language == "python" and not skipped:
                exec(text, names)
            elif language == "sh" and not skipped:
                for line in text.splitlines():
                    obey(line, fails="fails" in comment)
            elif language == "output" and not skipped:
                assert lines_not_in(printed.getvalue(), text, "figures vary" in comment) == [], printed.getvalue()
    for name in {file.stem for file in folder.glob("*.py")} - modules:
        sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def after_the_tutorial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    follow(DOCS / "tutorial.md", folder)
    return folder


def test_the_tutorial(after_the_tutorial):
    assert "Ours" in (after_the_tutorial / "table.tex").read_text()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(DOCS.glob("recipes/*.md"))], ids=lambda page: page.stem)
def test_a_recipe(page, after_the_tutorial, tmp_path):
    follow(page, shutil.copytree(after_the_tutorial, tmp_path / "work"))


def test_the_reference_is_current():
    for name, text in reference.pages().items():
        assert (DOCS / name).read_text("utf-8") == text, "run: python -m tools.reference docs"


def test_every_model_and_policy_has_its_formula():
    assert all(model.about and model.about.formula for model in MODELS.entries.values() if is_builtin(model))
    assert set(OF_POLICIES) == set(POLICIES.entries)


def test_no_table_cell_is_a_paragraph():
    lines = [line for page in (ROOT / "README.md", *DOCS.rglob("*.md")) for line in page.read_text("utf-8").split("\n")]
    assert [cell for line in lines if line.startswith("| ") for cell in line.split("|") if len(cell) > 302] == []


def test_the_python_reference_lists_every_public_name():
    listed = re.findall(r"^::: (.*)", (DOCS / "reference/python.md").read_text(), re.MULTILINE)
    public = {f"{package}.{name}" for package in OUR_PACKAGES for name in import_module(package).__all__}
    assert public <= set(listed)


def test_the_contributors_map_is_the_folder_listing():
    listed = re.findall(r"^\| `([a-z/]+)` \|", (ROOT / "CONTRIBUTING.md").read_text(), re.MULTILINE)
    folders = {
        file.parent for package in (*OUR_PACKAGES, "tools/reference") for file in ROOT.glob(f"{package}/**/*.py")
    }
    assert sorted(listed) == sorted(folder.relative_to(ROOT).as_posix() for folder in folders)
