"""Paired differences: between configs that differ in one key, and between the combined model and its parents."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from analysis.render.artefact import Artefact, table
from analysis.stats.cells import Difference, Rounded
from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant, describe
from cbmcore.config.errors import counted
from cbmcore.store.specs import on_test_set

_MOST_ROWS = 300


def _differences(comparison: Comparison, first: Variant, second: Variant) -> dict[str, Any]:
    figures: dict[str, tuple[str, int | None]] = {
        comparison.measure_name.removesuffix(" (%)"): (comparison.measure, None)
    }
    shared = [level for level in first.levels[:-1] if level in second.levels]
    for level in shared[:1]:
        figures |= {
            f"With {counted(level, 'concept')}": (comparison.measure, level),
            f"With {level} corrected": (f"corrected_{comparison.measure}", level),
        }
    names = {
        "correction_auc": "Correction area",
        "concept_accuracy": "Concept accuracy",
        "urr_task": "Task URR",
        "ois": "OIS × 100",
    }
    figures |= {name: (metric, None) for metric, name in names.items() if metric in comparison.metrics}
    for test_set in comparison.test_sets:
        metric = on_test_set(test_set, comparison.measure)
        part = comparison.spec(metric).part
        if comparison.content_of(first, part) == comparison.content_of(second, part):
            figures[f"On {test_set}"] = (metric, None)
    return {
        name: Difference.paired(comparison.cell(first, *figure, scale=100), comparison.cell(second, *figure, scale=100))
        for name, figure in figures.items()
    }


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    keys = dict.fromkeys(key for variant in comparison.variants for key in variant.config)
    pairs = [
        (key, variant, family[0])
        for key in keys
        if len({variant.config.get(key) for variant in comparison.variants}) > 1
        for family in comparison.families(key)
        for variant in family[1:]
        if describe(variant.row, [key])
    ]
    rows = [
        {"From": base.label, "Change": describe(variant.row, [key])} | _differences(comparison, variant, base)
        for key, variant, base in pairs[:_MOST_ROWS]
    ]
    if rows:
        cut = f" These are the first {_MOST_ROWS} of {len(pairs)} pairs." if len(pairs) > _MOST_ROWS else ""
        yield table(
            comparison,
            "ablations",
            "Ablations",
            f"What changing one key of a config adds to each test figure, in points.{cut}",
            rows,
        )

    best = {variant.model: variant for variant in comparison.best_per_model}
    parents = [best[name] for name in ("matryoshka", "minimal") if name in best]
    child = best.get("minimal_matryoshka")
    if child and parents:
        seconds = dict(zip(comparison.runs.run_id, comparison.runs.train_seconds, strict=True))

        def column(parent: Variant) -> dict[str, Any]:
            corrected = {
                f"{k} corrected, full head": Difference.paired(
                    *(comparison.point_of_curve(v, "prefix", k) for v in (child, parent))
                )
                for k in child.levels[:-1][:2]
            }
            # The runs of a pack share one timing, so these are no replicates, and get no interval.
            of_child, of_parent = (fmean(seconds[i] for i in variant.run_ids) for variant in (child, parent))
            return (
                corrected
                | _differences(comparison, child, parent)
                | {"Training seconds": Rounded(of_child - of_parent, 1)}
            )

        columns = {f"Difference from {parent.label}": column(parent) for parent in parents}
        rows = [
            {"Figure": figure} | {name: figures.get(figure, "") for name, figures in columns.items()}
            for figure in dict.fromkeys(figure for figures in columns.values() for figure in figures)
        ]
        caption = (
            f"Does the bottleneck make early corrections work better, and what does it cost? The test figures of "
            f"{child.label} minus each parent's, in points."
        )
        yield table(comparison, "combined_against_parents", "The combined model against its parents", caption, rows)
