"""What a few questions to a person buy each model, and what the evidence model's side channel adds."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, table
from analysis.render.plotting import legend, line_style, new_panels
from analysis.stats.cells import Cell, Difference
from analysis.stats.comparison import Comparison
from analysis.stats.people import PERFECT_EXPERT, gain, real_answers
from analysis.stats.variants import Variant
from cbmcore.store.specs import Policy

_COUNTS = (1, 2, 4, 8, 16)
_A_FEW = 4


@dataclass(frozen=True)
class Expert:
    """One kind of answers, and the policy by which each model asks for them."""

    name: str
    policies: dict[Variant, str]


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    experts = [expert for expert in _experts(comparison) if expert.policies]
    if experts:
        caption = _caption(comparison)
        yield Plot(
            "questions", f"{comparison.measure_name} against questions", caption, partial(_draw, comparison, experts)
        )
        rows = [_row(comparison, expert, variant) for expert in experts for variant in expert.policies]
        yield table(comparison, "questions", f"{comparison.measure_name} after each number of questions", caption, rows)
    yield from _side_channel(comparison)


def _experts(comparison: Comparison) -> Iterator[Expert]:
    def asking_by(policy: Policy) -> dict[Variant, str]:
        return {
            v: policy.label
            for v in comparison.plotted_arms
            if isinstance(comparison.cell(v, comparison.policies[policy]), Cell)
        }

    people = real_answers(comparison)
    if people:
        who = "Recorded answers" if people.weighed.second else "People's rates"
        yield Expert(f"{who}, weighed", asking_by(people.weighed))
        if people.as_facts:
            yield Expert(f"{who}, taken as facts", asking_by(people.as_facts))
    for error in sorted({policy.error for policy in comparison.policies}):
        labels = {variant: comparison.policy_for(variant, error) for variant in comparison.plotted_arms}
        policies = {variant: label for variant, label in labels.items() if label}
        yield Expert(f"Wrong {error:.0%} of the time" if error else "Perfect expert", policies)


def _caption(comparison: Comparison) -> str:
    caption = "The test split after so many questions about single concepts."
    people = real_answers(comparison)
    if people:
        caption += (
            f" The first results are with {people.name}. Weighed, an answer counts as evidence about the class, as it "
            "does in an export. Taken as a fact, it overwrites the concept."
        )
        if people.weighed.second:
            caption += " Only the samples that have recorded answers are scored there."
    return (
        f"{caption} The perfect expert reads out the dataset's labels, which gives an upper bound. With that expert, a "
        "model asks by the first of these policies that it has: information, learned, coop, confidence, prefix, "
        "counted, interview. The last weighs even that expert's answers as it would a real person's."
    )


def _row(comparison: Comparison, expert: Expert, variant: Variant) -> dict[str, object]:
    policy = expert.policies[variant]
    concepts = variant.levels[-1]
    few = min(_A_FEW, concepts)
    return {
        "Expert": expert.name,
        "Model": variant.label,
        "Policy": policy.partition(":")[0],
        "No question": comparison.point_of_curve(variant, policy, 0),
        **{
            f"After {k}": comparison.point_of_curve(variant, policy, k)
            for k in sorted({*_COUNTS, few})
            if k <= concepts
        },
        f"Gain after {few}": gain(comparison, variant, policy, few),
    }


def _side_channel(comparison: Comparison) -> Iterator[Artefact]:
    rows = []
    for variant in (
        variant for variant in comparison.best_per_arm if isinstance(comparison.cell(variant, "open_accuracy"), Cell)
    ):
        for prefix, corrections in (("", "none"), ("corrected_", "all")):
            shut, opened = (comparison.cell(variant, f"{state}_{prefix}accuracy") for state in ("shut", "open"))
            row = {"Model": variant.label, "Corrections": corrections, "Concepts alone": shut}
            rows.append(row | {"With the side channel": opened, "It adds": Difference.paired(opened, shut)})
    if rows:
        caption = (
            "Test accuracy of one set of weights. With the side channel shut, the class depends on the input only "
            "through the concepts' evidence. What it adds to all corrections is what the concepts leave out. "
        )
        yield table(comparison, "side_channel", "What the side channel adds", caption + PERFECT_EXPERT, rows)


def _draw(comparison: Comparison, experts: list[Expert]) -> Figure:
    figure, all_axes = new_panels(len(experts), 2 if len(experts) == 4 else 3, sharey=True)
    for axes, expert in zip(all_axes, experts, strict=True):
        for variant, policy in expert.policies.items():
            curve = 100 * comparison.curves(variant, policy).mean(axis=1).loc[: _COUNTS[-1]]
            axes.plot(curve, markersize=2.5, **line_style(variant, comparison.plotted_arms, markers=True))
        axes.set(title=expert.name, xlabel="Questions", ylabel=comparison.measure_name)
        axes.label_outer()
        axes.locator_params("x", integer=True)
    return legend(figure)
