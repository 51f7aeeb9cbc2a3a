"""The Matryoshka paper's tables and figures on accuracy per level."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, by_variant, table
from analysis.render.plotting import legend, level_lines, new_panels, variant_panels
from analysis.stats.cells import Cell, Difference, Rounded, mark_winner
from analysis.stats.comparison import Comparison
from analysis.stats.papers import published
from analysis.stats.people import PERFECT_EXPERT
from analysis.stats.variants import Variant, describe


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    paper = partial(published, "matryoshka", comparison)
    second, second_name = ("macro_f1", "Macro F1 (%)") if comparison.is_classification else ("rmse", "RMSE")
    measured = [comparison.cell(variant, comparison.measure) for variant in comparison.variants]
    columns: dict[str, list[Any]] = {
        "Concepts": ["n/a" if variant.no_concepts else variant.levels[-1] for variant in comparison.variants],
        comparison.measure_name: mark_winner(measured),
        "95% interval": [cell.interval() if isinstance(cell, Cell) else "" for cell in measured],
        second_name: mark_winner(
            [comparison.cell(variant, second) for variant in comparison.variants], comparison.is_classification
        ),
        "All corrected": [
            comparison.cell(variant, f"corrected_{comparison.measure}") for variant in comparison.variants
        ],
        "Published accuracy": [
            paper(variant, comparison.measure, variant.levels[-1]) for variant in comparison.variants
        ],
    }
    caption = f"On the test split, with all of a model's concepts. {PERFECT_EXPERT}"
    if any(columns["95% interval"]):
        caption += " The interval covers both the seeds and the sampling of the test split."
    else:
        del columns["95% interval"]
    yield table(
        comparison,
        "matryoshka_table_1",
        "All models (Matryoshka Table 1)",
        caption,
        by_variant(comparison, columns),
        "matryoshka",
    )

    nested = [variant for variant in comparison.variants if len(variant.levels) > 1]
    if not nested:
        return
    rows = [
        {
            "Model": variant.label,
            "Level": level,
            comparison.measure_name: comparison.cell(variant, comparison.measure, level),
            "Published accuracy": paper(variant, comparison.measure, level),
            second_name: comparison.cell(variant, second, level),
            "Published F1": paper(variant, second, level),
        }
        | (
            {"Concept accuracy (%)": comparison.cell(variant, "concept_accuracy", level)}
            if "concept_accuracy" in comparison.metrics
            else {}
        )
        | {"Published concept accuracy": paper(variant, "concept_accuracy", level)}
        for variant in nested
        for level in variant.levels
    ]
    caption = (
        "Each level's head on predicted concepts, and how well that prefix's concepts are predicted, on the test split."
    )
    yield table(
        comparison, "matryoshka_table_2", "Results per level (Matryoshka Table 2 and D.2)", caption, rows, "matryoshka"
    )

    matched = f"corrected_{comparison.measure}"
    full = f"corrected_{comparison.measure}_full"
    rows = [
        {
            "Model": variant.label,
            "Corrected": level,
            "Matched head": comparison.cell(variant, matched, level),
            "Full head": comparison.cell(variant, full, level),
            "Lookup table": Rounded(comparison.lookup(variant).get(level, math.nan), 1),
            "Gain of the full head": Difference.paired(
                comparison.cell(variant, full, level), comparison.cell(variant, matched, level)
            ),
            "Published matched": paper(variant, matched, level),
            "Published full": paper(variant, full, level),
        }
        for variant in nested
        for level in variant.levels[:-1]
    ]
    caption = (
        f"{comparison.measure_name} with a prefix corrected. The matched head reads only that prefix; the full head "
        f"also reads the predicted rest. {PERFECT_EXPERT} The lookup table uses no model: it gives the training "
        "labels' commonest class, or their mean, for those true concepts. "
        "A matched head that equals it shows only what the labels tell."
    )
    if comparison.is_binary:
        caption += " The heads answer at their threshold, which may give up accuracy to find more cases."
    yield table(
        comparison, "matryoshka_table_6", "Matched against full head (Matryoshka Table 6)", caption, rows, "matryoshka"
    )

    yield from _level_sampling(comparison)
    shown = [
        variant for variant in comparison.plotted_arms if variant in nested and len(comparison.rows("history", variant))
    ]
    if shown:
        caption = "Each head's validation figure during training, for each arm's best config, averaged over seeds."
        yield Plot(
            "matryoshka_figure_2",
            "Training per head (Matryoshka Figure 2)",
            caption,
            partial(_training, comparison, shown),
        )
    for key, name, title in (("backbone.name", "4a", "Backbones"), ("model.order", "4b", "Concept order")):
        families = [family for family in comparison.families(key) if family[0] in nested]
        # A frozen backbone has other training settings, so it joins the others by its arm.
        extra = [v for v in nested if key == "backbone.name" and families and v.arm.startswith(families[0][0].arm)]
        if families:
            variants = [replace(variant, label=describe(variant.row, [key])) for variant in families[0]]
            variants = [*variants, *(variant for variant in extra if variant not in families[0])][:8]
            caption = (
                f"On the test split, for {families[0][0].model} configs that differ in {key}. Bars are one standard "
                f"deviation. {PERFECT_EXPERT}"
            )
            yield Plot(
                f"matryoshka_figure_{name}",
                f"{title} (Matryoshka Figure {name})",
                caption,
                partial(_family, comparison, variants),
            )


def _level_sampling(comparison: Comparison) -> Iterator[Artefact]:
    rows = []
    ratios = []
    seconds = dict(zip(comparison.runs.run_id, comparison.runs.train_seconds, strict=True))
    for family in comparison.families("model.level_sampling"):
        every, random = sorted(family, key=lambda variant: variant.config["model.level_sampling"])
        ratios.append(
            f"{fmean(map(seconds.__getitem__, every.run_ids)) / fmean(map(seconds.__getitem__, random.run_ids)):.2f}"
        )
        metrics = {comparison.measure_name: f"corrected_{comparison.measure}"}
        if comparison.is_classification:
            metrics["Macro F1 (%)"] = "corrected_macro_f1"
        for name, metric in metrics.items():
            rows += [
                {
                    "Model": every.arm,
                    "Figure": name,
                    "Level": level,
                    "All levels": comparison.cell(every, metric, level),
                    "Random level": comparison.cell(random, metric, level),
                    "Gain of a random level": Difference.paired(
                        comparison.cell(random, metric, level), comparison.cell(every, metric, level)
                    ),
                    "Published all": published("matryoshka", comparison, every, metric, level),
                    "Published random": published("matryoshka", comparison, random, metric, level),
                }
                for level in every.levels
            ]
    if rows:
        caption = (
            f"With the prefix corrected, on the test split. Training all levels took {', '.join(ratios)} times as "
            f"long (published: 2.35). {PERFECT_EXPERT}"
        )
        yield table(
            comparison,
            "matryoshka_table_5",
            "All levels against a random level a step (Matryoshka Table 5)",
            caption,
            rows,
            "matryoshka",
        )


def _training(comparison: Comparison, variants: list[Variant]) -> Figure:
    figure, all_axes = variant_panels(variants, "Epoch", f"{comparison.measure_name} on validation")
    curves = {}
    for variant in all_axes:
        history = comparison.rows("history", variant)
        validated = history[(history.split == "val") & (history.metric == comparison.measure)]
        curves[variant] = validated.pivot_table("value", "epoch", "level")
    levels = sorted({level for means in curves.values() for level in means})
    for variant, axes in all_axes.items():
        means = curves[variant]
        for level in means:
            shade = colormaps["viridis"](0.9 * levels.index(level) / max(len(levels) - 1, 1))
            axes.plot(
                means.index,
                100 * means[level],
                color=shade,
                marker="." if len(means) < 4 else "",
                label=f"{level:.0f} concepts",
            )
    return legend(figure, order=[f"{level:.0f} concepts" for level in levels])


def _family(comparison: Comparison, variants: list[Variant]) -> Figure:
    figure, (plain, fixed) = new_panels(2, sharey=True)
    metric = "macro_f1" if comparison.is_classification else comparison.measure
    level_lines(plain, comparison, variants, metric)
    level_lines(fixed, comparison, variants, f"corrected_{metric}")
    plain.set(
        title="Predicted concepts", ylabel="Macro F1 (%)" if comparison.is_classification else comparison.measure_name
    )
    fixed.set(title="Those concepts corrected")
    return legend(figure)
