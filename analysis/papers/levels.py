"""The Matryoshka paper's tables and figures on accuracy per level."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, by_variant, table
from analysis.render.plotting import legend, level_lines, panels, variant_panels
from analysis.stats.cells import Cell, Difference, mark_winner
from analysis.stats.comparison import Comparison
from analysis.stats.papers import published
from analysis.stats.people import PERFECT_EXPERT
from analysis.stats.variants import Variant, describe


def artefacts(c: Comparison) -> Iterator[Artefact]:
    paper = partial(published, "matryoshka", c)
    second, second_name = ("macro_f1", "Macro F1 (%)") if c.is_classification else ("rmse", "RMSE")
    measured = [c.cell(variant, c.measure) for variant in c.variants]
    columns: dict[str, list[Any]] = {
        "Concepts": ["n/a" if variant.no_concepts else variant.levels[-1] for variant in c.variants],
        c.measure_name: mark_winner(measured),
        "95% interval": [cell.interval() if isinstance(cell, Cell) else "" for cell in measured],
        second_name: mark_winner([c.cell(variant, second) for variant in c.variants], c.is_classification),
        "All corrected": [c.cell(variant, f"corrected_{c.measure}") for variant in c.variants],
        "Published accuracy": [paper(variant, c.measure, variant.levels[-1]) for variant in c.variants],
    }
    caption = f"On the test split, with all of a model's concepts. {PERFECT_EXPERT}"
    if any(columns["95% interval"]):
        caption += " The interval covers both the seeds and the sampling of the test split."
    else:
        del columns["95% interval"]
    yield table(
        c,
        "matryoshka_table_1",
        "All models (Matryoshka Table 1)",
        caption,
        by_variant(c, columns),
        "matryoshka",
    )

    nested = [variant for variant in c.variants if len(variant.levels) > 1]
    if not nested:
        return
    rows = [
        {
            "Model": variant.label,
            "Level": level,
            c.measure_name: c.cell(variant, c.measure, level),
            "Published accuracy": paper(variant, c.measure, level),
            second_name: c.cell(variant, second, level),
            "Published F1": paper(variant, second, level),
        }
        | (
            {"Concept accuracy (%)": c.cell(variant, "concept_accuracy", level)}
            if "concept_accuracy" in c.metrics
            else {}
        )
        | {"Published concept accuracy": paper(variant, "concept_accuracy", level)}
        for variant in nested
        for level in variant.levels
    ]
    caption = (
        "Each level's head on predicted concepts, and how well that prefix's concepts are predicted, on the test split."
    )
    yield table(c, "matryoshka_table_2", "Results per level (Matryoshka Table 2 and D.2)", caption, rows, "matryoshka")

    matched = f"corrected_{c.measure}"
    full = f"corrected_{c.measure}_full"
    rows = [
        {
            "Model": variant.label,
            "Corrected": level,
            "Matched head": c.cell(variant, matched, level),
            "Full head": c.cell(variant, full, level),
            "Full less matched": Difference.paired(c.cell(variant, full, level), c.cell(variant, matched, level)),
            "Published matched": paper(variant, matched, level),
            "Published full": paper(variant, full, level),
        }
        for variant in nested
        for level in variant.levels[:-1]
    ]
    caption = (
        f"{c.measure_name} with a prefix corrected. The matched head reads only that prefix; the full head also reads "
        f"the predicted rest. {PERFECT_EXPERT}"
    )
    yield table(c, "matryoshka_table_6", "Matched against full head (Matryoshka Table 6)", caption, rows, "matryoshka")

    yield from _level_sampling(c)
    shown = [variant for variant in c.plotted_arms if variant in nested and len(c.rows("history", variant))]
    if shown:
        caption = "Each head's validation figure during training, for each arm's best config, averaged over seeds."
        yield Plot(
            "matryoshka_figure_2",
            "Training per head (Matryoshka Figure 2)",
            caption,
            partial(_training, c, shown),
        )
    for key, name, title in (("backbone.name", "4a", "Backbones"), ("model.order", "4b", "Concept order")):
        families = [family for family in c.families(key) if family[0] in nested]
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
                partial(_family, c, variants),
            )


def _level_sampling(c: Comparison) -> Iterator[Artefact]:
    rows = []
    ratios = []
    seconds = dict(zip(c.runs.run_id, c.runs.train_seconds, strict=True))
    for family in c.families("model.level_sampling"):
        every, random = sorted(family, key=lambda variant: variant.config["model.level_sampling"])
        ratios.append(
            f"{fmean(map(seconds.__getitem__, every.run_ids)) / fmean(map(seconds.__getitem__, random.run_ids)):.2f}"
        )
        for name, metric in [
            (c.measure_name, f"corrected_{c.measure}"),
            ("Macro F1 (%)", "corrected_macro_f1"),
        ][: 1 + c.is_classification]:
            rows += [
                {
                    "Model": every.arm,
                    "Figure": name,
                    "Level": level,
                    "All levels": c.cell(every, metric, level),
                    "Random level": c.cell(random, metric, level),
                    "Random less all": Difference.paired(c.cell(random, metric, level), c.cell(every, metric, level)),
                    "Published all": published("matryoshka", c, every, metric, level),
                    "Published random": published("matryoshka", c, random, metric, level),
                }
                for level in every.levels
            ]
    if rows:
        caption = (
            f"With the prefix corrected, on the test split. Training all levels took {', '.join(ratios)} times as "
            f"long (published: 2.35). {PERFECT_EXPERT}"
        )
        yield table(
            c,
            "matryoshka_table_5",
            "All levels against a random level a step (Matryoshka Table 5)",
            caption,
            rows,
            "matryoshka",
        )


def _training(c: Comparison, variants: list[Variant]) -> Figure:
    figure, all_axes = variant_panels(variants, "Epoch", f"{c.measure_name} on validation")
    curves = {}
    for variant in all_axes:
        history = c.rows("history", variant)
        validated = history[(history.split == "val") & (history.metric == c.measure)]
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
                label=f"{level:.0f}",
            )
        axes.legend(title="Concepts", ncols=2)
    return figure


def _family(c: Comparison, variants: list[Variant]) -> Figure:
    figure, (plain, fixed) = panels(2, sharey=True)
    metric = "macro_f1" if c.is_classification else c.measure
    level_lines(plain, c, variants, metric)
    level_lines(fixed, c, variants, f"corrected_{metric}")
    plain.set(title="Predicted concepts", ylabel="Macro F1 (%)" if c.is_classification else c.measure_name)
    fixed.set(title="Those concepts corrected")
    return legend(figure)
