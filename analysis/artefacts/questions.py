"""What a few questions to an expert buy each model, and what the evidence model's side channel adds."""

from collections.abc import Iterator
from functools import partial

from matplotlib.figure import Figure

from analysis.artefacts.kinds import Artefact, Plot, table
from analysis.render.plotting import colour, legend, panels, wrapped
from analysis.stats.cells import Cell, Difference
from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant

_COUNTS = (1, 2, 4, 8, 16)
Asking = dict[float, dict[Variant, str]]
"""By the chance that the expert errs, each model's policy."""


def artefacts(c: Comparison) -> Iterator[Artefact]:
    models = [variant for variant in c.best_per_model if not variant.no_concepts]
    errors = sorted({policy.error for policy in c.policies})
    asking = {error: {v: policy for v in models if (policy := c.policy_for(v, error))} for error in errors}
    if asking := {error: policies for error, policies in asking.items() if policies}:
        caption = (
            "The test split after so many questions about single concepts. A model asks by the first of these policies "
            "that it has: information, learned, coop, confidence, prefix."
        )
        yield Plot("questions", "Accuracy against questions", caption, partial(_draw, c, asking))
        rows = [
            {"Expert": _expert(error), "Model": v.label, "Policy": policy.partition(":error")[0]}
            | {"No question": c.cell(v, c.measure)}
            | {f"After {k}": c.point_of_curve(v, policy, k) if k <= v.levels[-1] else "" for k in _COUNTS}
            for error, policies in asking.items()
            for v, policy in policies.items()
        ]
        yield table(c, "questions", f"{c.measure_name} after each number of questions", caption, rows)
    yield from _side_channel(c)


def _side_channel(c: Comparison) -> Iterator[Artefact]:
    rows = []
    for variant in (variant for variant in c.best_per_arm if isinstance(c.cell(variant, "open_accuracy"), Cell)):
        for prefix, corrections in (("", "none"), ("corrected_", "all")):
            shut, opened = (c.cell(variant, f"{state}_{prefix}accuracy") for state in ("shut", "open"))
            row = {"Model": variant.label, "Corrections": corrections, "Concepts alone": shut}
            rows.append(row | {"With the side channel": opened, "It adds": Difference.paired(opened, shut)})
    if rows:
        caption = (
            "Test accuracy of one set of weights. With the side channel shut, the class depends on the input only "
            "through the concepts' evidence. What it adds to all corrections is what the concepts leave out."
        )
        yield table(c, "side_channel", "What the side channel adds", caption, rows)


def _expert(error: float) -> str:
    return f"Wrong {error:.0%} of the time" if error else "Always right"


def _draw(c: Comparison, asking: Asking) -> Figure:
    figure, all_axes = panels(len(asking), sharey=True)
    for axes, (error, policies) in zip(all_axes, asking.items(), strict=True):
        for variant, policy in policies.items():
            curve = 100 * c.curves(variant, policy).mean(axis=1).loc[: _COUNTS[-1]]
            label = wrapped(f"{variant.label}, by {policy.partition(':error')[0]}")
            axes.plot(curve, ".-", color=colour(variant.model), label=label)
        axes.set(title=f"An expert who is {_expert(error).lower()}", xlabel="Questions")
        axes.locator_params("x", integer=True)
    all_axes[0].set_ylabel(c.measure_name)
    return legend(figure)
