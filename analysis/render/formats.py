"""A table's cells as text, CSV and Markdown. In each, a user's text stays text."""

import math
import re
from numbers import Real

import pandas as pd

from analysis.stats.cells import Absent, Cell, Difference, Interval, Rounded
from cbmcore.store.spreadsheets import defused


def text_of(value: object) -> str:
    if isinstance(value, Rounded) and not pd.isna(value):
        return f"{value:z.{value.digits}f}"
    if isinstance(value, float):
        return "" if pd.isna(value) else f"{value:.0f}" if value.is_integer() else f"{value:z.4g}"
    return "" if value is None else str(value)


def is_bold(value: object) -> bool:
    return isinstance(value, Cell | Difference) and value.bold


def sort_key(value: object) -> str:
    """The number by which a page sorts the cell. Empty if it is text."""
    number = value.mean if isinstance(value, Cell | Difference) else value.low if isinstance(value, Interval) else value
    return f"{number:.6g}" if isinstance(number, Real) and not pd.isna(number) else ""


def run_ids_of(value: object) -> str:
    return " ".join(value.values if isinstance(value, Cell) else value.run_ids if isinstance(value, Difference) else ())


def numeric(cells: pd.DataFrame) -> pd.DataFrame:
    """Split each column of cells into the mean, its spread or interval, n and the run ids. Gaps become NaN."""
    columns: dict[str, list[object]] = {}
    for name, column in cells.items():
        values = column.tolist()
        if any(isinstance(value, Cell) for value in values):
            parts = {"": lambda c: c.mean, " sd": lambda c: c.sd, " n": lambda c: len(c.values)}
            if any(isinstance(value, Cell) and value.shows_interval for value in values):
                parts |= {" low": lambda c: c.ends[0], " high": lambda c: c.ends[1]}
        elif any(isinstance(value, Difference) for value in values):
            parts = {
                "": lambda d: d.mean,
                " low": lambda d: d.low,
                " high": lambda d: d.high,
                " n": lambda d: len(d.run_ids) // 2,
            }
        else:
            columns |= _plain_columns(name, values)
            continue
        for suffix, part in (parts | {" runs": run_ids_of}).items():
            columns[name + suffix] = [part(value) if isinstance(value, Cell | Difference) else None for value in values]
    return pd.DataFrame(columns)


def _plain_columns(name: str, values: list[object]) -> dict[str, list[object]]:
    """Give an interval's ends, and a published mean and its deviation, a column each."""
    if any(isinstance(value, Interval) for value in values):
        intervals = [value if isinstance(value, Interval) else Interval(math.nan, math.nan) for value in values]
        return {f"{name} low": [i.low for i in intervals], f"{name} high": [i.high for i in intervals]}
    if name.startswith("Published") and all(re.fullmatch(r"(-?[\d.]+( ± [\d.]+)?)?", str(value)) for value in values):
        means, _, deviations = zip(*(str(value).partition(" ± ") for value in values), strict=True)
        texts = {name: means, f"{name} sd": deviations}
        return {key: [float(text or "nan") for text in column] for key, column in texts.items() if any(column)}
    return {name: list(map(_plain, values))}


def _plain(value: object) -> object:
    if isinstance(value, Rounded):
        return float(value)
    return value.value if isinstance(value, Absent) else value


def to_csv(frame: pd.DataFrame) -> str:
    return frame.map(defused).rename(columns=defused).to_csv(index=False, lineterminator="\n", float_format="%.10g")


def to_markdown(cells: pd.DataFrame, title: str, caption: str) -> str:
    def escaped(value: object) -> str:
        text = re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", text_of(value).replace("\n", " "))
        return f"**{text}**" if is_bold(value) else text

    rows = [
        list(map(escaped, cells.columns)),
        ["---"] * cells.shape[1],
        *(list(map(escaped, row)) for row in cells.to_numpy(object)),
    ]
    return "\n".join([f"**{escaped(title)}.** {escaped(caption)}", "", *(f"| {' | '.join(row)} |" for row in rows), ""])
