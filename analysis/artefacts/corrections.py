"""Correction curves, their areas, and the stopping rule."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, by_variant, table
from analysis.render.plotting import (
    GREY,
    correction_axis,
    distinct_style,
    keyed_line,
    legend,
    line_style,
    new_panels,
    variant_panels,
)
from analysis.stats.cells import Cell, Difference, mark_winner
from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant
from cbmcore.store.specs import Policy

_ERROR_FIGURES = {"confidence": ("5", "Least confident first"), "random": ("10", "In random order")}


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    areas = {policy.label: metric for policy, metric in comparison.policies.items()}
    usable = [variant for variant in comparison.plotted if not variant.no_concepts]
    if not areas or not usable:
        return
    if "prefix" in areas:
        caption = (
            "The test split after a perfect expert corrects the first k concepts of the concept ranking, averaged "
            "over seeds. The dotted grey line is a lookup table from those k true concepts alone, fitted on train. It "
            "is no bound: a head that also reads the predicted rest can pass it."
        )
        if any(len(variant.levels) > 1 for variant in usable):
            caption += " The matched head is the smallest that reads all k. Dots mark the levels that were trained."
        if any(variant.config.get("model.shared_head") for variant in usable):
            caption += " A shared head's line joins those, and the faint one shows it at widths that it never trained."
        if any(variant.model == "ecbm" for variant in usable):
            caption += " From its first correction on, ecbm classifies from the concepts alone, as its authors' does."
        yield Plot("corrections", "Correction curves", caption, partial(_prefix_curves, comparison, usable))
    policies = [policy for policy in comparison.policies if not policy.by_group]
    if len(policies) > 1:
        shown = [variant for variant in comparison.plotted_arms if variant in usable]
        caption = (
            "Each arm's best config, through the full head. The policy prefix follows the concept ranking, random has "
            "a new order for each sample, and confidence asks for the least confident concept first."
        )
        if any(policy.name == "oracle" for policy in policies):
            caption += " oracle is a greedy choice that knows the label and stops once the class is right."
        caption += policy_notes(policies)
        yield Plot(
            "matryoshka_figure_3",
            "Policies (Matryoshka Figure 3)",
            caption,
            partial(_policies, comparison, shown, policies),
        )
    priced = [
        variant for variant in comparison.plotted_arms if comparison.rows("interventions", variant).cost.notna().any()
    ]
    if priced:
        caption = "Each arm's best config, against the mean cost of the corrections so far." + policy_notes(
            comparison.policies
        )
        yield Plot(
            "costs",
            "Policies by cost",
            caption,
            partial(_policies, comparison, priced, list(comparison.policies), by_cost=True),
        )
    for name, (number, title) in _ERROR_FIGURES.items():
        faultless = [policy for policy in comparison.policies if policy.name == name and policy.has_perfect_expert]
        if faultless:
            caption = (
                f"Test error through the full head as a perfect expert corrects concepts or whole groups of them, "
                f"{title.lower()}. Lines are means over seeds."
            )
            yield Plot(
                f"minimal_figure_{number}",
                f"{title} (Minimal Figure {number})",
                caption,
                partial(_errors, comparison, usable, faultless),
            )
    columns = {
        policy.marked: mark_winner([comparison.cell(variant, area) for variant in comparison.variants])
        for policy, area in comparison.policies.items()
    }
    caption = (
        f"{comparison.measure_name} through the full head, averaged over every number of corrections from none to all."
    )
    caption += policy_notes(comparison.policies)
    known = usable[0].row["known_concepts"]
    if known < 0.995:
        caption += f" Only the {known:.0%} of test concepts that are known can be corrected."
    yield table(
        comparison, "correction_areas", "Area under each correction curve", caption, by_variant(comparison, columns)
    )
    if "lazy_checked" in comparison.metrics:
        yield from _stopping_rule(comparison, [variant for variant in comparison.plotted_arms if variant in usable])


def policy_notes(policies: Collection[Policy]) -> str:
    notes = ""
    if any(policy.marked != policy.label for policy in policies):
        notes += " A policy that is marked (oracle) sees the truth, which none can in use."
    if any(policy.second for policy in policies):
        notes += " With :second the answers are one person's recorded ones, and only the samples with such are scored."
    if any(policy.rates for policy in policies):
        notes += " With :rates the answers are drawn at real people's rates."
    if any(policy.weighs_answers for policy in policies):
        notes += " interview weighs each answer as evidence about the class, and doesn't give it to the model's head."
    if any(policy.has_perfect_expert for policy in policies):
        notes += " Unless a policy says otherwise, its expert is perfect, and reads out the dataset's labels."
    return notes


def _prefix_curves(comparison: Comparison, variants: list[Variant]) -> Figure:
    nested = [variant for variant in variants if len(variant.levels) > 1]
    figure, all_axes = new_panels(2 if nested else 1)
    by_mrmr = max(variants, key=lambda variant: (variant.config["model.order"] == "mrmr", variant.levels[-1]))
    for axes, head, shown in zip(all_axes, ("full", "matched"), (variants, nested), strict=False):
        for variant in shown:
            curve = 100 * comparison.curves(variant, "prefix", head).mean(axis=1)
            if head == "matched" and len(curve):
                _matched_line(axes, variant, curve, line_style(variant, variants))
            else:
                axes.plot(curve, **line_style(variant, variants))
        label = f"lookup table ({by_mrmr.config['model.order'].rpartition('/')[2]} order)"
        lowest = axes.get_ylim()[0]  # The lookup starts at chance, which would flatten the models' curves.
        axes.plot(comparison.lookup(by_mrmr), color=GREY, linestyle=":", label=label)
        axes.set_ylim(lowest, max(axes.dataLim.y1 + 0.05 * (axes.dataLim.y1 - lowest), lowest + 1))
        axes.set(title=f"{head.capitalize()} head", ylabel=comparison.measure_name)
        correction_axis(axes, max(variant.levels[-1] for variant in shown))
    return legend(figure)


def _matched_line(axes: Axes, variant: Variant, curve: pd.Series, style: dict[str, Any]) -> None:
    levels = [level for level in variant.levels if level in curve.index]
    if variant.config.get("model.shared_head"):
        axes.plot(curve, color=style["color"], linewidth=0.6, alpha=0.35)
        curve = curve[sorted({*range(levels[0]), *levels})]
    axes.plot(curve, **style)
    axes.plot(curve[levels], "o", color=style["color"])


def _policies(comparison: Comparison, variants: list[Variant], policies: list[Policy], by_cost: bool = False) -> Figure:
    figure, all_axes = variant_panels(variants, "Mean cost", comparison.measure_name)
    for variant, axes in all_axes.items():
        for place, policy in enumerate(policies):
            curve = 100 * comparison.curves(variant, policy.label).mean(axis=1)
            x = comparison.curves(variant, policy.label, column="cost").mean(axis=1) if by_cost else curve.index
            axes.plot(x, curve, linewidth=1.2, label=policy.marked, **distinct_style(place))
        if not by_cost:
            correction_axis(axes, variant.levels[-1])
    return legend(figure)


def _errors(comparison: Comparison, variants: list[Variant], policies: list[Policy]) -> Figure:
    figure, all_axes = new_panels(len(policies), sharey=True)
    for axes, policy in zip(all_axes, policies, strict=True):
        for variant in variants:
            curve = comparison.curves(variant, policy.label).mean(axis=1)
            axes.plot(100 * curve.index / max(1, len(curve) - 1), 100 * (1 - curve), **line_style(variant, variants))
        axes.set_xlabel(f"{'Groups' if policy.by_group else 'Concepts'} corrected (%)")
    all_axes[0].set_ylabel("Error (%)" if comparison.is_classification else "Unexplained variance (%)")
    return legend(figure)


def _stopping_rule(comparison: Comparison, variants: list[Variant]) -> Iterator[Artefact]:
    targets = sorted(filter(None, {comparison.spec(metric).target for metric in comparison.metrics}))
    rules = {f"rule@{target}": f"Threshold for {target:.0%}" for target in targets}

    def budgets(variant: Variant) -> dict[int, Cell]:
        cells = {k: comparison.cell(variant, "budget_accuracy", k) for k in range(variant.levels[-1] + 1)}
        return {k: cell for k, cell in cells.items() if isinstance(cell, Cell)}

    rows = []
    for variant in variants:
        for rule, name in (rules | {"lazy": "Oracle"}).items():
            checked = comparison.cell(variant, f"{rule}_checked", digits=1)
            accuracy = comparison.cell(variant, f"{rule}_accuracy")
            row: dict[str, object] = {
                "Model": variant.label,
                "Rule": name,
                "Concepts checked": checked,
                "Accuracy (%)": accuracy,
            }
            if "lazy_fixed_accuracy" in comparison.metrics:
                fixed = comparison.cell(variant, f"{rule}_fixed_accuracy")
                row |= {"Fixed budget of that cost": fixed, "Gain over that budget": Difference.paired(accuracy, fixed)}
            rows.append(row)
        for target in targets if isinstance(comparison.cell(variant, f"ask@{targets[0]}_checked"), Cell) else ():
            asked = comparison.cell(variant, f"ask@{target}_checked", digits=1)
            accuracy = comparison.cell(variant, f"ask@{target}_accuracy")
            row = {"Model": variant.label, "Rule": f"By information, for {target:.0%}"}
            rows.append(row | {"Concepts checked": asked, "Accuracy (%)": accuracy})
    caption = (
        "A perfect expert corrects longer and longer prefixes until the model's confidence passes a threshold, set per "
        "stage on validation for a target accuracy. The oracle is the paper's lazy verification, which stops once "
        "the answer is right. All on the test split."
    )
    if f"ask@{targets[0]}_checked" in comparison.metrics:
        caption += " By information, each sample gets its own questions, until one confidence is reached."
    if "lazy_fixed_accuracy" in comparison.metrics:
        caption += (
            " The fixed budget checks as many concepts on average, by sharing the samples at random between the two "
            "stages that do that best on validation."
        )
    yield table(comparison, "stopping_rule", "Stopping without the label", caption, rows)

    def points(variant: Variant, names: Collection[str]) -> tuple[list[float], list[float]]:
        checked = [comparison.mean(variant, f"{name}_checked") for name in names]
        return checked, [comparison.mean(variant, f"{name}_accuracy") for name in names]

    def draw() -> Figure:
        figure, all_axes = variant_panels(variants, "Mean concepts checked", "Accuracy (%)")
        for variant, axes in all_axes.items():
            fixed = {k: cell.mean for k, cell in budgets(variant).items()}
            keyed_line(axes, variant, "fixed budget", list(fixed), list(fixed.values()), marker=".", linestyle="--")
            keyed_line(axes, variant, "confidence rule", *points(variant, rules), marker="o")
            if comparison.runs_with(variant, "questions"):
                asked = points(variant, [f"ask@{target}" for target in targets])
                keyed_line(axes, variant, "by information", *asked, marker="s", linestyle=":")
            keyed_line(axes, variant, "oracle", *points(variant, ["lazy"]), marker="*", markersize=9, linestyle="")
        return legend(figure)

    yield Plot(
        "stopping_rule",
        "Concepts checked against accuracy",
        "The rule at each target, beside fixed budgets and the oracle. Up and to the left is better. At a fixed budget "
        "a nested model answers from the checked concepts alone, so a small one can be worse than none.",
        draw,
    )
