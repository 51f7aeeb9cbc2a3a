"""The tables and plots that a user picks: `Results.table` and `Results.curves`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure

from analysis.artefacts import named
from analysis.artefacts.corrections import policy_notes
from analysis.artefacts.test_sets import by_noise
from analysis.render import formats, latex
from analysis.render.artefact import cell_notes
from analysis.render.bands import COLUMN_STYLE, ColumnFigure, against_values, banded_line
from analysis.render.plotting import DASHES, correction_axis, line_style
from analysis.stats.cells import Cell, mark_winner, with_bold
from analysis.stats.comparison import Comparison
from analysis.stats.sections import Placed
from analysis.stats.variants import describe
from cbmcore.config.errors import ResultsError
from cbmcore.store.output import Output
from cbmcore.store.results import StoredResults
from cbmcore.store.specs import MetricSpec, on_test_set

Names = str | Sequence[str] | Mapping[str, str]
Metric = str | tuple[str, int]
Metrics = str | Sequence[Metric] | Mapping[Any, str]
File = str | PathLike[str] | None
_AREA = "correction_auc"
_SPLIT_NAMES = {"val": "the validation split", "test": "the test split"}


@dataclass(frozen=True, repr=False)
class ChosenTable:
    """A table that `Results.table` gives, ready to print or to save."""

    cells: pd.DataFrame
    notes: str
    """What its cells mean."""

    def to_frame(self) -> pd.DataFrame:
        """Return the table with numbers as numbers: each mean, its `sd`, its `n` and its `runs`."""
        return formats.numeric(self.cells)

    def to_latex(
        self, file: File = None, *, caption: str = "Results", label: str = "results", overwrite: bool = False
    ) -> str:
        """Return a LaTeX float that needs booktabs and graphicx, with the label `tab:LABEL`.

        It is also written to any `file`. That replaces a file that cbmsweep didn't write, or that has changed since,
        only with `overwrite`.
        """
        return _saved(latex.to_latex(self.cells, caption.rstrip("."), self.notes, label), file, overwrite)

    def to_markdown(self, file: File = None, *, caption: str = "Results", overwrite: bool = False) -> str:
        """Return the table as Markdown, and write it to any `file` as `to_latex` does."""
        return _saved(formats.to_markdown(self.cells, caption.rstrip("."), self.notes), file, overwrite)

    def __repr__(self) -> str:
        texts = self.cells.map(lambda value: formats.text_of(value) + ("*" if formats.is_bold(value) else ""))
        return f"{texts.to_string(index=False)}\n{self.notes.replace('A bold cell', 'A cell with *')}"

    def _repr_html_(self) -> str:
        def html(value: object) -> str:
            return (
                f"<b>{escape(formats.text_of(value))}</b>" if formats.is_bold(value) else escape(formats.text_of(value))
            )

        table = self.cells.map(html).rename(columns=escape).to_html(index=False, escape=False)
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{escape(self.notes)}</p></div>'


def _saved(text: str, file: File, overwrite: bool) -> str:
    if file is not None:
        Output(overwrite).write_file(Path(file), text.encode())
    return text


def _unknown(what: str, name: str, valid: Sequence[str]) -> ResultsError:
    near = get_close_matches(name, valid, n=1)
    return ResultsError(
        f"These results have no {what} '{name}'. "
        + (f"Did you mean '{near[0]}'?" if near else f"They have: {', '.join(valid)}.")
    )


def _renamed(given: Any) -> dict[Any, str | None]:
    return dict(given) if isinstance(given, Mapping) else dict.fromkeys([given] if isinstance(given, str) else given)


def _having(placed: list[Placed], where: Mapping[str, Any]) -> list[Placed]:
    """Keep the configs that have these values, or that have no such key."""
    for key, value in where.items():
        if not any(key in row.variant.config for row in placed):
            raise _unknown("key", key, sorted({name for row in placed for name in row.variant.config}))
        values = sorted({str(row.variant.config[key]) for row in placed if key in row.variant.config})
        placed = [row for row in placed if row.variant.row.get(key) == value or key not in row.variant.config]
        if not any(key in row.variant.config for row in placed):
            raise _unknown(f"value of {key}:", str(value), values)
    if not placed:
        raise ResultsError("These results have no finished replicate.")
    return placed


@dataclass(frozen=True)
class Choice:
    """The configs that a user has chosen to show, as the rows of a table or the lines of a plot."""

    rows: dict[Placed, str]
    """Each with its label."""
    ablated: dict[Placed, str]
    """Each row's values of the `data.*` keys that differ within its study."""

    @classmethod
    def of(
        cls,
        results: StoredResults,
        study: str | None,
        arms: Names | None,
        where: Mapping[str, Any],
        free: str | None = None,
    ) -> "Choice":
        """Choose the configs of some arms that have the values in `where`.

        `free` is a key that the labels leave out.
        """
        found = named(results)
        if study is not None and study not in found:
            raise _unknown("study", study, list(found))
        studies = {row: name for name, section in found.items() if study in (None, name) for row in section.placed}
        placed = _having([row for row in studies if row.variant.is_current], where)
        studies_with = Counter(arm for arm, _ in {(row.variant.arm, studies[row]) for row in placed})
        full_names = {row: f"{studies[row]}/{row.variant.arm}" for row in placed}
        names = {row: full_names[row] if studies_with[row.variant.arm] > 1 else row.variant.arm for row in placed}
        present = list(dict.fromkeys(names.values()))

        rows = {}
        hidden_keys = (*where, *filter(None, [free]))
        for arm, new_name in _renamed(present if arms is None else arms).items():
            own_rows = [row for row in placed if arm in (names[row], full_names[row])]
            if not own_rows:
                raise _unknown("finished arm", arm, present)
            labels = [found[studies[row]].label(row.variant, hidden_keys, new_name or names[row]) for row in own_rows]
            for row, label in zip(own_rows, labels, strict=True):  # A search may have several winners.
                rows[row] = f"{label} ({row.variant.chosen})" if labels.count(label) > 1 and not free else label
        return cls(rows, {row: describe(row.variant.row, found[studies[row]].data_keys) for row in rows})

    @property
    def main(self) -> Comparison:
        return next(iter(self.rows)).comparison

    def spec(self, metric: str) -> MetricSpec:
        having = (
            row.comparison for row in self.rows if metric in (*row.comparison.metrics, *row.comparison.own_metrics)
        )
        return next(having, self.main).spec(metric)

    def samples_of(self, row: Placed, split: str, spec: MetricSpec) -> Hashable:
        """Return a key that is equal for the rows that can be paired: those scored on the same samples."""
        if spec.test_set:
            return self.ablated[row], row.comparison.content_of(row.variant, spec.part)
        is_known = split == "test" and not any(map(pd.isna, row.test_sets)) and not row.variant.is_pooled
        return self.ablated[row], row.test_sets if is_known else row.comparison.data_id

    def policy(self, label: str) -> Any:
        policies = {policy.label: policy for row in self.rows for policy in row.comparison.policies}
        if label not in policies:
            raise _unknown("policy", label, list(policies))
        return policies[label]

    def check_metric(self, name: str) -> None:
        stored = list(
            {metric for row in self.rows for metric in (*row.comparison.metrics, *row.comparison.own_metrics)}
        )
        if name not in stored:
            raise _unknown("metric", name, sorted(stored))


def _title(spec: MetricSpec) -> str:
    metric = spec.name
    names = {
        "auroc": "AUROC",
        "r2": "R²",
        "rmse": "RMSE",
        "macro_f1": "Macro F1",
        "concept_macro_f1": "Concept macro F1",
    }
    name = names.get(metric) or (metric.replace("_", " ").capitalize() if spec.built_in else metric)
    if spec.policy:
        name = f"Correction area, {spec.policy.marked}"
    return name + (" (%)" if spec.in_percent else "")


def table(choice: Choice, metrics: Metrics | None, level: int | None, splits: Names, policy: str | None) -> ChosenTable:
    main = choice.main
    split_names = _renamed(splits)
    valid = ["val", "test", *dict.fromkeys(name for row in choice.rows for name in row.comparison.test_sets)]
    default = [_AREA] if policy else [main.measure, f"corrected_{main.measure}"]
    columns: dict[str, list[Any]] = {"Model": list(choice.rows.values())}
    policies = [choice.policy(policy)] if policy else []
    are_all_paired = True
    for split, split_name in split_names.items():
        if split not in valid:
            raise _unknown("split or test set", split, valid)
        for metric, name in _renamed(default if metrics is None else metrics).items():
            metric, at = metric if isinstance(metric, tuple) else (metric, level)
            if policy and metric == _AREA:
                metric = next(filter(None, (row.comparison.policies.get(policies[0]) for row in choice.rows)))
                at = None
            title, spec, cells = _column(choice, metric, at, split, policy)
            policies += filter(None, [choice.spec(metric).policy])
            samples = [choice.samples_of(row, split, spec) for row in choice.rows]
            are_all_paired &= len(set(samples)) == 1
            suffix = f", {split_name or split}" if len(split_names) > 1 else ""
            columns[(name or title) + suffix] = _with_winners(cells, samples, spec.higher_is_better)

    frame = with_bold(pd.DataFrame(columns, dtype=object))
    if len({len(value.values) for value in frame.to_numpy().ravel() if isinstance(value, Cell)}) == 1:
        frame = frame.map(lambda value: replace(value, shows_count=False) if isinstance(value, Cell) else value)
    places = [_SPLIT_NAMES.get(split, f"the test set {split}") for split in split_names]
    notes = [f"On {' and '.join(places)}.", *cell_notes(frame, [row.variant for row in choice.rows])]
    if not are_all_paired:
        notes.append("A row is compared only with those on the same data.")
    return ChosenTable(frame, " ".join(notes) + policy_notes(policies))


def _column(
    choice: Choice, metric: str, level: int | None, split: str, policy: str | None
) -> tuple[str, MetricSpec, list[Any]]:
    """Return one column's title, the spec of what is stored for it, and its cells."""
    choice.check_metric(metric)
    title = _title(choice.spec(metric))
    is_point_of_curve = bool(policy) and metric == choice.main.measure and level is not None
    if split == "val" and not any(metric in row.comparison.validation_metrics for row in choice.rows):
        raise ResultsError(f"{metric} is stored for validation only where it is the study's --objective.")
    if split not in _SPLIT_NAMES:
        stored = on_test_set(split, metric)
        if is_point_of_curve or not any(stored in row.comparison.metrics for row in choice.rows):
            raise ResultsError(
                f"The test set {split} has the main scores and each policy's area, but not this {metric}."
            )
        metric = stored
        split = "test"
    if policy and is_point_of_curve and split == "test":
        assert level is not None
        cells = [row.comparison.point_of_curve(row.variant, policy, level) for row in choice.rows]
        return f"{title}, {level} corrected", choice.spec(metric), cells
    cells = [row.comparison.cell(row.variant, metric, level, split) for row in choice.rows]
    return title if level is None else f"{title}, {level} concepts", choice.spec(metric), cells


def _with_winners(cells: list[Any], samples: list[Hashable], higher_is_better: bool) -> list[Any]:
    """Mark the best cell among each group of rows that were scored on the same samples."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for place, key in enumerate(samples):
        groups[key].append(place)
    for places in groups.values():
        for place, cell in zip(places, mark_winner([cells[i] for i in places], higher_is_better), strict=True):
            cells[place] = cell
    return cells


def correction_curves(choice: Choice, policies: Names, head: str, by_cost: bool) -> Figure:
    """Plot correction curves, in which an arm keeps its colour and a policy its dashes."""
    chosen = {choice.policy(label): name for label, name in _renamed(policies).items()}
    rows = {row: label for row, label in choice.rows.items() if not row.variant.no_concepts}
    with mpl.rc_context(COLUMN_STYLE):
        figure = ColumnFigure()
        axes = figure.subplots()
        most = 0
        for row, label in rows.items():
            for place, (policy, name) in enumerate(chosen.items()):
                curves = 100 * row.comparison.curves(row.variant, policy.label, head)
                style = line_style(row.variant, [row.variant for row in rows]) | {"label": label}
                if len(chosen) > 1:
                    policy_name = name or policy.marked
                    line_name = f"{label}, {policy_name}" if len(rows) > 1 else policy_name
                    style |= {"linestyle": DASHES[place % len(DASHES)], "label": line_name}
                if len(curves):
                    x = _costs(row, policy.label, head) if by_cost else curves.index
                    banded_line(axes, x, curves.mean(axis=1), curves.std(axis=1), style)
                    most = max(most, len(curves) - 1)
        if not most:
            raise ResultsError(f"These arms have no such curve through the {head} head. Only prefix has a matched one.")
        if by_cost:
            axes.set_xlabel("Mean cost of the corrections")
        else:
            correction_axis(axes, most)
            axes.set_xlabel(f"{'Groups' if all(policy.by_group for policy in chosen) else 'Concepts'} corrected")
        axes.set_ylabel(choice.main.measure_name)
        axes.legend(axes.lines, [str(line.get_label()) for line in axes.lines])
    return figure


def _costs(row: Placed, policy: str, head: str) -> pd.Series:
    costs = row.comparison.curves(row.variant, policy, head, "cost").mean(axis=1)
    if costs.isna().any():
        raise ResultsError(
            f"{row.variant.label} has no costs. Run the study again with eval.costs: nothing is retrained."
        )
    return costs


def curves_against(choice: Choice, key: str, metric: str | None) -> Figure:
    metric = metric or choice.main.measure
    choice.check_metric(metric)
    series: dict[str, dict[Any, Placed]] = {}
    for row, label in choice.rows.items():
        if key in row.variant.config:
            series.setdefault(label, {}).setdefault(row.variant.config[key], row)
    if not series:
        raise _unknown("key", key, sorted({name for row in choice.rows for name in row.variant.config}))
    firsts = [next(iter(points.values())).variant for points in series.values()]
    lines = []
    for (label, points), first in zip(series.items(), firsts, strict=True):
        cells = {value: row.comparison.cell(row.variant, metric) for value, row in points.items()}
        if key == "data.test_noise" and 0 in points:  # A study makes each of its values a further test set.
            cells |= by_noise(points[0].comparison, points[0].variant, metric)
        lines.append((cells, line_style(first, firsts, markers=True) | {"label": label}))
    with mpl.rc_context(COLUMN_STYLE):
        figure = ColumnFigure()
        axes = figure.subplots()
        against_values(axes, lines)
        axes.set(xlabel=key.partition(".")[2].replace("_", " ").capitalize(), ylabel=_title(choice.spec(metric)))
        axes.legend(axes.lines, [str(line.get_label()) for line in axes.lines])
    return figure
