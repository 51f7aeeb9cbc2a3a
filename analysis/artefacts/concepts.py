"""A row for each concept, and what a model believes of each class's concepts."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import pandas as pd

from analysis.render.artefact import Artefact, table
from analysis.stats.cells import Absent, Cell, Rounded
from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant

_SCORES = {"accuracy": "Accuracy", "macro_f1": "Macro F1", "auroc": "AUROC"}
_MOST_CELLS = 1500
_LISTED = 6


def _rows(comparison: Comparison, name: str, variant: Variant, part: str, by: str) -> pd.DataFrame:
    rows = comparison.rows(name, variant, part)
    return rows[(rows.split == "test") & (rows["by"] == by)].astype(dict.fromkeys(("run_id", "name", "item"), str))


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    models = sorted(
        comparison.plotted_arms,
        key=lambda variant: comparison.choice is None or variant.arm != comparison.choice.arm,
    )
    rows = [row for variant in models for row in _concepts(comparison, variant)]
    if rows:
        caption = (
            "Each arm's best config, on the test samples whose value is known, in percent. The balanced score is "
            "the mean recall of a concept's values, or R² for a number, and the baseline is what a constant gets. A "
            "concept is learnt if its score's 95% interval lies above that. The gain is what correcting only that "
            "concept adds to balanced accuracy, or to R². Prevalence is the share of yes, or of the commonest value."
        )
        if any("Deletion" in row for row in rows):
            caption += (
                " Deletion is how many times as far hiding the top tenth of a concept's map moves it as hiding a "
                "random tenth does. Below 3, the concept has no clear place."
            )
        yield table(comparison, "by_concept", "Results by concept", caption, rows)
    for variant in models:
        beliefs = _rows(comparison, "details", variant, "details", "class table")
        if len(beliefs):
            yield _class_table(comparison, variant, beliefs[beliefs.run_id == beliefs.run_id.iloc[0]])
            break


def _concepts(comparison: Comparison, variant: Variant) -> Iterator[dict[str, Any]]:
    plain = _rows(comparison, "breakdowns", variant, "imbalance", "concept")
    details = _rows(comparison, "details", variant, "details", "concept")
    deletion = _rows(comparison, "breakdowns", variant, "deletion", "concept")
    by_run: dict[tuple[str, str], dict[str, float]] = {}
    for rows, column in ((plain, "metric"), (deletion, "metric"), (details, "item")):
        for run_id, name, metric, value in rows.dropna(subset="value")[["run_id", "name", column, "value"]].to_numpy():
            by_run.setdefault((name, metric), {})[run_id] = value
    cells = {key: Cell(values) for key, values in by_run.items()}
    for name, samples in (details if len(details) else plain).drop_duplicates("name")[["name", "samples"]].to_numpy():
        row: dict[str, Any] = {"Model": variant.label, "Concept": name, "Samples": samples}
        if len(details):
            prevalence, score, baseline, half_width, gain = (
                cells.get((name, item)) for item in ("prevalence", "score", "baseline", "half_width", "gain")
            )
            row["Prevalence"] = Rounded(prevalence.mean, 1) if prevalence else ""
            row |= dict.fromkeys(("Balanced score", "Baseline", "Learnt"), Absent.NOT_APPLICABLE)
            if score and baseline and half_width:
                learnt = "yes" if score.mean - half_width.mean > baseline.mean else "not learnt"
                row |= {"Balanced score": score, "Baseline": Rounded(baseline.mean, 1), "Learnt": learnt}
            row["Gain"] = Rounded(gain.mean, 1) if gain else ""
        if (name, "deletion") in cells:
            row["Deletion"] = Rounded(fmean(by_run[name, "deletion"].values()), 1)
        yield row | {title: cells.get((name, metric), "") for metric, title in _SCORES.items()}


def _class_table(comparison: Comparison, variant: Variant, beliefs: pd.DataFrame) -> Artefact:
    matrix = beliefs.pivot_table("value", "name", "item", sort=False)
    caption = f"What the first seed of {variant.label} believes of each class's concepts, from the training split. "
    rows: list[dict[str, Any]]
    if matrix.size <= _MOST_CELLS:
        caption += "Each cell is a probability, or a continuous concept's mean."
        by_concept = matrix.T if len(matrix) < matrix.shape[1] else matrix
        heading = "Class" if by_concept is matrix else "Concept"
        rows = [
            {f"{heading} ": name} | {str(k): Rounded(v, 2) for k, v in row.items()}
            for name, row in by_concept.iterrows()
        ]
    else:
        caption += "These set a class apart most from the others. The export's class_table.csv has every concept."
        apart = (matrix - matrix.mean()) / (matrix.max() - matrix.min()).clip(lower=1)
        rows = [
            {
                "Class": name,
                "Its concepts": ", ".join(f"{k} ({matrix.at[name, k]:.2f})" for k in row.nlargest(_LISTED).index),
            }
            for name, row in apart.iterrows()
        ]
    return table(comparison, "class_table", "Each class's concepts", caption, rows)
