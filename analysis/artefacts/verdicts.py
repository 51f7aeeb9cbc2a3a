"""The sentences below the first screen: who is ahead, and what a reader should worry about."""

from collections.abc import Iterator

import pandas as pd

from analysis.stats.answer import beats_a_constant, constant_answer, listing
from analysis.stats.cells import Absent, Cell, Difference, mark_winner, with_bold
from analysis.stats.comparison import WITH_CORRECTIONS, Comparison
from analysis.stats.sections import Section
from analysis.stats.variants import Variant, describe
from cbmcore.config.errors import counted

_EDGE = 0.05
_WATCHED = {"accuracy": "accuracy", "macro_f1": "macro F1", "r2": "R²"}


def answer(section: Section) -> list[str]:
    """Say who leads among each arm's best config on validation."""
    comparison = section.main
    arms = [variant for variant in comparison.best_per_arm if variant.is_current]
    plain = "accuracy" if comparison.is_classification else "R²"
    topics = {
        comparison.measure: f"test {plain}",
        f"corrected_{comparison.measure}": f"{plain} with all concepts corrected",
    }
    if comparison.is_unbalanced and "balanced_accuracy" in comparison.metrics:  # A constant has most of the accuracy.
        topics = {
            "balanced_accuracy": "test balanced accuracy",
            "corrected_balanced_accuracy": "balanced accuracy with all concepts corrected",
        }
    if comparison.objective.metric.name not in WITH_CORRECTIONS:
        topics.setdefault(comparison.objective.metric.name, f"test {comparison.objective.metric.name}")
    signs = {
        metric: comparison.objective.sign if metric == comparison.objective.metric.name else 1 for metric in topics
    }
    columns = {m: mark_winner([comparison.cell(v, m) for v in arms], signs[m] > 0) for m in topics}
    judged = with_bold(pd.DataFrame(columns, dtype=object))
    sentences = []
    for metric, topic in topics.items():
        cells = {v: cell for v, cell in zip(arms, judged[metric], strict=True) if isinstance(cell, Cell)}
        if cells:
            sentences.append(_lead(comparison, metric, cells, topic, signs[metric]))
    return sentences + list(_data_effects(section, plain))


def _lead(comparison: Comparison, metric: str, cells: dict[Variant, Cell], topic: str, sign: int) -> str:
    """Say who leads in one metric. A model is called best only if it beats a constant answer."""
    (first, best), *rest = sorted(cells.items(), key=lambda item: -sign * item[1].mean)
    is_useful = beats_a_constant(comparison, first, metric, picked_from=len(cells))
    if is_useful is False:
        return f"In {topic}, no model beats {constant_answer(comparison)} beyond chance. The highest is {best.plain}."
    if not rest:
        return f"The {topic} of {first.label} is {best.plain}."
    second, next_best = rest[0]
    top = "best" if is_useful else "highest" if sign > 0 else "lowest"
    if next_best.plain == best.plain:
        tied = [variant.label for variant, cell in cells.items() if cell.plain == best.plain]
        return f"{listing(tied)} share the {top} {topic}, {best.plain}."
    lead = f"{first.label} has the {top} {topic}, {best.plain}, and {second.label} is next with {next_best.plain}."
    if best.bold:
        return f"{lead} That lead is more than seeds and the choice of test samples explain."
    if best.p_value is None:
        has_seeds = all(len(cell.values) > 1 for cell in cells.values())
        needed = "a stored score for each sample" if has_seeds else "two seeds"
        return f"{lead} Without {needed}, such a lead can't be told from chance."
    return f"{lead} Seeds and the choice of test samples could explain that lead."


def _data_effects(section: Section, plain: str) -> Iterator[str]:
    """Say what changes as a numeric `data.*` key goes from its main value to the one farthest from it."""
    for key in section.data_keys if section.main.variants else ():
        start = section.main.variants[0].config.get(key)
        series = section.series(key)
        values = {value for points in series.values() for value in points}
        if not all(isinstance(value, int | float) for value in {start, *values}) or not values:
            continue
        end = max(values, key=lambda value: abs(value - start))
        changes = []
        for label, points in series.items():
            ends = [
                points[v].comparison.cell(points[v].variant, section.main.measure) for v in (start, end) if v in points
            ]
            if len(ends) == 2 and isinstance(ends[0], Cell) and isinstance(ends[1], Cell):
                changes.append(f"from {ends[0].plain} to {ends[1].plain} for {label}")
        if changes:
            yield f"As {key} goes from {start:g} to {end:g}, {plain} goes {listing(changes)}."


def cautions(comparison: Comparison) -> list[str]:
    current = [variant for variant in comparison.detailed if variant.is_current]
    return [
        *_made_worse(comparison, current),
        *_still_improving(comparison, current),
        *_at_an_edge(comparison, current),
    ]


def _made_worse(comparison: Comparison, variants: list[Variant]) -> Iterator[str]:
    for variant in (variant for variant in variants if not variant.no_concepts and not variant.is_chosen_by_fold):
        falls = list(_falls(comparison, variant))
        if falls:
            yield f"Corrections make {variant.label} worse: {falls[0]}."


def _falls(comparison: Comparison, variant: Variant) -> Iterator[str]:
    """Each fall of a point or more with all concepts corrected, and of two points on the way there."""
    for metric, name in _WATCHED.items():
        plain = comparison.cell(variant, metric)
        fixed = comparison.cell(variant, f"corrected_{metric}")
        change = Difference.paired(fixed, plain)
        if isinstance(plain, Absent) or isinstance(fixed, Absent) or isinstance(change, Absent):
            continue
        if change.mean <= -1 or (change.high is not None and change.high < 0):
            yield f"its {name} falls from {plain.plain} to {fixed.plain} with all concepts corrected"
    names = {comparison.measure: _WATCHED[comparison.measure]} | (
        {"balanced_accuracy": "balanced accuracy"} if comparison.is_unbalanced else {}
    )
    for policy in (policy for policy in comparison.policies if policy.has_perfect_expert or policy.weighs_answers):
        for metric, name in names.items():
            curve = 100 * comparison.curves(variant, policy.label, column=metric).mean(axis=1).dropna()
            if len(curve) and curve.min() <= curve.iloc[0] - (1 if curve.idxmin() == curve.index[-1] else 2):
                after = f"{counted(int(curve.idxmin()), 'answer')} under the policy {policy.label}"
                yield f"its {name} falls from {curve.iloc[0]:.1f}% to {curve.min():.1f}% after {after}"


def _still_improving(comparison: Comparison, variants: list[Variant]) -> Iterator[str]:
    history = comparison.results.history
    rows = history[history.run_id.isin(comparison.seed_of) & (history.split == "val") & (history.metric == "score")]
    improving = set()
    for run_id, epochs in rows.sort_values("epoch").groupby("run_id", observed=True):
        if len(epochs) > 1 and epochs.value.iloc[-1] > epochs.value.iloc[:-1].max():
            improving.add(run_id)
    counts = {variant: len(improving.intersection(variant.run_ids)) for variant in variants}
    names = [f"{v.label} ({count} of {len(v.run_ids)} seeds)" for v, count in counts.items() if count]
    if names:
        yield f"The best validation score came in the last epoch for {listing(names)}. More train.epochs may help."


def _at_an_edge(comparison: Comparison, variants: list[Variant]) -> Iterator[str]:
    """Name the searches that chose the edge of a range. A range that starts at 0 can't be widened there."""
    record = comparison.results.records.get(comparison.study)
    for variant in variants:
        ranges = record.arms[variant.arm].ranges if record and variant.arm in record.arms else {}
        edges = []
        for key, span in ranges.items():
            if key in variant.config and key in variant.row["searched"] and describe(variant.row, [key]):
                position = span.position(variant.config[key])
                if position >= 1 - _EDGE or (position <= _EDGE and span.low != 0):
                    edges.append(f"{describe(variant.row, [key])} in {span.low:g} to {span.high:g}")
        if edges:
            listed = "; ".join(edges)
            yield f"The search of {variant.label} chose the edge of a range: {listed}. A wider one may do better."
