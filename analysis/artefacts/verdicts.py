"""The sentences that open a report: who is ahead, and what a reader should worry about."""

from collections.abc import Iterator

import pandas as pd

from analysis.stats.cells import Cell, Difference, mark_winner, with_bold
from analysis.stats.comparison import Comparison
from analysis.stats.sections import Section
from analysis.stats.variants import Variant, describe

_EDGE = 0.05
_MOST_NAMED = 4


def answer(section: Section) -> list[str]:
    """Of each arm's best config on validation."""
    c = section.main
    arms = [variant for variant in c.best_per_arm if variant.is_current]
    plain = "accuracy" if c.is_classification else "R²"
    topics = {c.measure: f"test {plain}", f"corrected_{c.measure}": f"{plain} with all concepts corrected"}
    if c.objective.metric.name not in ("score", "correction_score"):
        topics.setdefault(c.objective.metric.name, f"test {c.objective.metric.name}")
    signs = {metric: c.objective.sign if metric == c.objective.metric.name else 1 for metric in topics}
    columns = {m: mark_winner([c.cell(v, m) for v in arms], signs[m] > 0) for m in topics}
    judged = with_bold(pd.DataFrame(columns, dtype=object))
    sentences = []
    for metric, topic in topics.items():
        cells = {v.label: cell for v, cell in zip(arms, judged[metric], strict=True) if isinstance(cell, Cell)}
        if cells:
            sentences.append(_lead(cells, topic, signs[metric]))
    return sentences + list(_data_effects(section, plain))


def _shown(cell: Cell) -> str:
    return f"{cell.mean:.{cell.digits}f}{'%' if cell.scale == 100 else ''}"


def _lead(cells: dict[str, Cell], topic: str, sign: int) -> str:
    (first, best), *rest = sorted(cells.items(), key=lambda item: -sign * item[1].mean)
    if not rest:
        return f"The {topic} of {first} is {_shown(best)}."
    second, next_best = rest[0]
    if _shown(next_best) == _shown(best):
        tied = [name for name, cell in cells.items() if _shown(cell) == _shown(best)]
        return f"{_some(tied)} share the best {topic}, {_shown(best)}."
    lead = f"{first} has the best {topic}, {_shown(best)}, and {second} is next with {_shown(next_best)}."
    if best.bold:
        return f"{lead} That lead is more than seeds and the choice of test samples explain."
    if best.p_value is None:
        return f"{lead} It takes at least two seeds, and stored predictions, to tell such a lead from chance."
    return f"{lead} Seeds and the choice of test samples could explain that lead."


def _some(names: list[str]) -> str:
    shown = names if len(names) <= _MOST_NAMED else [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _data_effects(section: Section, plain: str) -> Iterator[str]:
    """From the main value of a numeric key to the one farthest from it."""
    for key in section.data_keys if section.main.variants else ():
        start, series = section.main.variants[0].config.get(key), section.series(key)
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
                changes.append(f"from {_shown(ends[0])} to {_shown(ends[1])} for {label}")
        if changes:
            yield f"As {key} goes from {start:g} to {end:g}, {plain} goes {_some(changes)}."


def cautions(c: Comparison) -> list[str]:
    current = [variant for variant in c.detailed if variant.is_current]
    return [*_made_worse(c, current), *_still_improving(c, current), *_at_an_edge(c, current)]


def _made_worse(c: Comparison, variants: list[Variant]) -> Iterator[str]:
    """A fall whose 95% interval reaches 0 isn't flagged. With one seed, it must be of a point or more."""
    for variant in variants:
        plain, fixed = c.cell(variant, c.measure), c.cell(variant, f"corrected_{c.measure}")
        change = Difference.paired(fixed, plain)
        if isinstance(plain, str) or isinstance(fixed, str) or isinstance(change, str):
            continue
        if change.mean <= -1 if change.high is None else change.high < 0:
            yield (
                f"Corrections make {variant.label} worse: it falls from {_shown(plain)} to {_shown(fixed)} with all "
                "concepts corrected. Its head relies on more than their true values."
            )


def _still_improving(c: Comparison, variants: list[Variant]) -> Iterator[str]:
    history = c.results.history
    rows = history[history.run_id.isin(c.seed_of) & (history.split == "val") & (history.metric == "score")]
    improving = set()
    for run_id, epochs in rows.sort_values("epoch").groupby("run_id", observed=True):
        if len(epochs) > 1 and epochs.value.iloc[-1] > epochs.value.iloc[:-1].max():
            improving.add(run_id)
    counts = {variant: len(improving.intersection(variant.run_ids)) for variant in variants}
    if names := [f"{v.label} ({count} of {len(v.run_ids)} seeds)" for v, count in counts.items() if count]:
        yield f"The best validation score came in the last epoch for {_some(names)}. More train.epochs may help."


def _at_an_edge(c: Comparison, variants: list[Variant]) -> Iterator[str]:
    """A range that starts at 0 can't be widened there."""
    record = c.results.records.get(c.study)
    for variant in variants:
        ranges = record.arms[variant.arm].ranges if record and variant.arm in record.arms else {}
        edges = []
        for key, span in ranges.items():
            if key in variant.config and key in variant.row["searched"]:
                position = span.position(variant.config[key])
                if position >= 1 - _EDGE or (position <= _EDGE and span.low != 0):
                    edges.append(f"{describe(variant.row, [key])} in {span.low:g} to {span.high:g}")
        if edges:
            listed = "; ".join(edges)
            yield f"The search of {variant.label} chose the edge of a range: {listed}. A wider one may do better."
