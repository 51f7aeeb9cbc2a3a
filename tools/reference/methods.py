"""The pages of models, policies and metrics, from each one's `About`."""

from cbmcore.built_in import MODELS
from cbmcore.config.ranges import Choice, LogUniform, Range
from cbmcore.config.registry import is_builtin
from cbmcore.evaluation.about import OF_PARTS, OF_POLICIES, OF_REALIGNMENT
from cbmcore.evaluation.catalogue import find_part
from cbmcore.models.protocol import ConceptModel

_MODELS = """# Models

Choose one with `model.name`. In the formulas, f are the backbone's features, z the concepts' codes, p their
probabilities, c their true values, y the label, h a head and q the predicted class distribution. L_c is the concept
loss, which is summed over concepts; most papers take a mean, so divide their weights by the number of concepts.

The two papers use γ and λ for different things, so the keys have names:

| Key | Symbol |
|---|---|
| `model.concept_weight` | α, and β in the Minimal CBM |
| `model.ib_weight`, `model.prototype_scale` | The Minimal CBM's γ and λ |
| `model.level_weights`, `model.nesting`, `model.order` | The Matryoshka CBM's λ_d, D and Π |

A model without categorical concepts of its own gets one binary concept for each category.
"""
_POLICIES = """# Policies

A policy decides which concept an expert is asked to correct next. List the ones that you want in `eval.policies`, each
as `NAME[:group][:realign][:error=P, :second or :rates]`. Each gives a curve of accuracy against the number of
corrections. Without one of the last three suffixes, the expert is perfect: they read out the dataset's labels.

| Suffix | Meaning |
|---|---|
| `:group` | One correction sets a whole group of concepts, which has the mean score of its members |
| `:realign` | [A network updates the other concepts](#realign) after each correction |
| `:error=0.1` | The expert gives a wrong value one time in ten |
| `:second` | The expert gives one person's recorded answers. Only the samples that have such are scored |
| `:rates` | The expert's answers are drawn at the dataset's `answer_rates` |

In the formulas, the concept with the highest score s goes next. q is the predicted class distribution, and q with
j = v above it is the same with concept j set to v. An expectation over v uses the model's own probabilities p.

Whatever a policy tunes, it tunes on validation. Where validation itself is scored, each half is scored with a tuning
on the other.
"""
_METRICS = """# Metrics

Every replicate gets `levels` and `imbalance`, and an area for each policy. Ask for the others in `eval.metrics`, or add
them to finished runs with `cbmsweep evaluate DIR --metric NAME`. `leakage` stands for `urr`, `cka`, `disentanglement`
and `ois`. In the formulas, z are the concepts' codes, c their true values, y the label and K the number of concepts.
"""


def _range(span: Range) -> str:
    if isinstance(span, Choice):
        return "one of " + ", ".join(map(str, span.options))
    return f"{span.low:g} to {span.high:g}" + (" on a log scale" if isinstance(span, LogUniform) else "")


def _facts(model: type[ConceptModel]) -> str:
    facts = [f"**Training modes:** {', '.join(model.modes)}."]
    facts.append(f"**May be continuous:** {' and '.join(sorted(model.takes_continuous)) or 'nothing'}.")
    facts += ["It needs a frozen backbone."] if model.needs_frozen_backbone else []
    ranges = "; ".join(f"`{key}`, {_range(span)}" for key, span in model.search.items())
    return " ".join(facts) + (f"\n\n**Its own search ranges:** {ranges}." if ranges else "")


def models_page() -> str:
    models = [(name, model) for name, model in MODELS.entries.items() if is_builtin(model)]
    sections = [
        f"## {name}\n\n{model.about.as_markdown()}\n\n{_facts(model)}\n" for name, model in models if model.about
    ]
    return "\n".join([_MODELS, *sections])


def policies_page() -> str:
    entries = OF_POLICIES | {"realign": OF_REALIGNMENT}
    return "\n".join([_POLICIES, *(f"## {name}\n\n{about.as_markdown()}\n" for name, about in entries.items())])


def metrics_page() -> str:
    sections = []
    for name, about in OF_PARTS.items():
        specs = find_part(name).metrics
        names = ", ".join(f"`{spec.name}`" for spec in specs)
        sections.append(
            f"## {specs[0].name if ':' in name else name}\n\n{about.as_markdown()}\n\n**Gives:** {names}.\n"
        )
    return "\n".join([_METRICS, *sections])
