"""From a column and what the description says of it to variables. What could be read in two ways is refused."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from cbmcore.config.errors import UserError, some
from cbmcore.data.dataset import Variable
from cbmcore.data.tables.column import FEW, MAX_CATEGORIES, MAX_CLASSES, Column, Findings
from cbmcore.data.tables.description import CONCEPT, ONE_CLASS_A_SAMPLE, ORDINAL, ColumnRules
from cbmcore.data.tables.structured import fields_in, labels_in, structures
from cbmcore.data.words import MISSING, NUMBER, canonical, first_match, fold, same_value, truth_value
from cbmcore.runtime.arrays import Array

_DROP = "drop"
_NULL = ("", "null", "~")
_LIST_MARKS = "|;&+,"
_LOW_CODES = (-1, -9, -99, -999, -9999, -99999)
_HIGH_CODES = (99, 999, 9999, 99999)
_MOST_NUMBERED_CLASSES = 20
_IN_A_DESCRIPTION = "under the column in a description, which `cbmsweep describe --write FILE.yaml` drafts."


def _with_unknown(column: Column, cells: ColumnRules) -> Column:
    """Set the spellings that mean unknown. Beside `+` or `++` alone, `-` is their opposite and not unknown."""
    unknown = cells.unknown if cells.unknown is not None else () if cells.exact else MISSING
    column = replace(column, unknown=unknown, exact=cells.exact)
    if cells.unknown is None and len(column.spellings) <= FEW and re.fullmatch(r"[-+/±]*\+", "".join(column.words[0])):
        return replace(column, unknown=tuple(set(unknown) - {"-"}))
    return column


def _mapped_values(column: Column, cells: ColumnRules, is_target: bool) -> list[str | None]:
    """Return what each spelling becomes under `values`, `blank` and `other`. None drops its rows."""
    results: list[str | None] = []
    uncovered = np.zeros(len(column.texts), bool)
    for i, text in enumerate(column.texts):
        pattern = first_match(text, list(cells.values or ()))
        if text == "" and cells.blank is not None:
            result = cells.blank
        elif cells.values and pattern is not None and not (column.missing[i] and "*" in pattern):
            result = cells.values[pattern]
        elif column.missing[i]:
            result = cells.other if is_target and cells.other is not None else ""
        elif cells.values is None:
            results.append(text)
            continue
        else:
            result = cells.other or ""
            uncovered[i] = cells.other is None
        results.append(None if result == _DROP else "" if result in _NULL else result)
    if uncovered.any():
        others = some(f"'{column.texts[i]}'" for i in np.flatnonzero(uncovered))
        raise column.error(
            uncovered, f"is not among its `values`. Add {others}, or say `other: drop` or `other: null`."
        )
    return results


def kept_rows(column: Column, cells: ColumnRules, is_target: bool, findings: Findings) -> Array:
    """Return [N] a mask that is false where the description says to drop the row."""
    column = _with_unknown(column, cells)
    dropped = np.array([result is None for result in _mapped_values(column, cells, is_target)])
    if dropped.any():
        values = some(f"'{column.texts[i]}'" if column.texts[i] else "blank" for i in np.flatnonzero(dropped))
        findings.notes.append(f"{column.counts[dropped].sum():,} rows were dropped whose '{column.name}' is {values}.")
    return ~dropped[column.codes]


def drops_rows(cells: ColumnRules) -> bool:
    return _DROP in (cells.blank, cells.other, *(cells.values or {}).values())


def as_described(column: Column, cells: ColumnRules, findings: Findings, is_target: bool = False) -> Column:
    """Apply a column's `unknown`, `values`, `blank` and `other`."""
    column = _with_unknown(column, cells)
    for i in np.flatnonzero(column.missing):
        text = column.spellings[i].as_py()
        if text and not (is_target and cells.other) and text not in (cells.values or ()):
            findings.notes.append(f"{column.counts[i]:,} times '{text}' in '{column.name}' means unknown.")
    if cells.values is None and cells.blank is None and cells.other is None:
        return column
    results = [result or "" for result in _mapped_values(column, cells, is_target)]
    ticks = {canonical(result) for result in results} - {"", canonical(cells.blank or "")}
    if cells.values is None and truth_value(cells.blank or "") == 0 and len(ticks) == 1 and not cells.separator:
        results = ["1" if canonical(result) in ticks and truth_value(result) is None else result for result in results]
    changed = np.array([canonical(new) != canonical(old) for old, new in zip(column.texts, results, strict=True)])
    changed = changed & np.array(list(map(bool, results)))
    if changed.any():
        keys = " and ".join(f"`{key}`" for key in ("values", "blank") if getattr(cells, key) is not None) or "`other`"
        findings.notes.append(f"{column.counts[changed].sum():,} cells of '{column.name}' were changed by its {keys}.")
    return replace(column.respelt(results), unknown=(), exact=cells.exact or cells.values is not None)


def _note_merges(column: Column, findings: Findings) -> None:
    same = defaultdict(list)
    for i in np.flatnonzero(~column.missing):
        same[column.keys[i]].append(f"'{column.texts[i]}' ({column.counts[i]:,})")
    merged = [" = ".join(spellings) for spellings in same.values() if len(spellings) > 1]
    if merged:
        findings.warnings.append(
            f"Spellings were merged: {some(merged, 10)} in '{column.name}'. To keep them apart, put `exact: true` "
            + _IN_A_DESCRIPTION
        )


def code_for_unknown(column: Column, is_feature: bool = False) -> int | None:
    """Find a spelling that stands apart as codes for unknown do, such as −1, −999, or NA among US and UK."""
    if len(column.spellings) <= MAX_CATEGORIES and "NA" in column.texts:
        others = [text for text, missing in zip(column.texts, column.missing, strict=True) if not missing]
        if others and all(re.fullmatch("[A-Z]{2}", text) and truth_value(text) is None for text in others):
            return column.texts.index("NA")
    numbers = np.unique(column.numbers[~np.isnan(column.numbers)])
    if len(numbers) < 3:
        return None
    lowest = numbers[0]
    highest = numbers[-1]
    is_low_code = lowest in _LOW_CODES and (numbers[1] >= 0 or numbers[1] - lowest > highest - numbers[1] > 2)
    if is_low_code and lowest == -1 and is_feature:  # A measurement may run on down to −1.
        rows_at = [column.counts[column.numbers == number].sum() for number in numbers[:2]]
        is_low_code = numbers[1] >= 0 and highest > 1 and (numbers[1] > 1 or rows_at[0] > 2 * rows_at[1])
    if is_low_code:
        return int(np.argmax(column.numbers == lowest))
    if highest in _HIGH_CODES and np.abs(numbers[:-1]).max() < highest / 4:
        return int(np.argmax(column.numbers == highest))
    return None


def refuse_codes_for_unknown(column: Column, cells: ColumnRules, is_feature: bool = False, fix: str = "") -> None:
    """Refuse a value such as −999, unless the column's `kind`, `unknown` or `values` settles it."""
    if cells.unknown is not None or cells.values is not None or cells.kind is not None or cells.exact:
        return
    code = code_for_unknown(column, is_feature)
    if code is not None:
        text = column.spellings[code].as_py()
        problem = f"may mean unknown. If so, put `unknown: [{text}]`{fix}, and if it is a value, `unknown: []`, "
        raise column.error(np.arange(len(column.counts)) == code, problem + _IN_A_DESCRIPTION)


def list_mark(column: Column) -> str | None:
    """Return the separator, if cells combine values that also occur alone."""
    if len(column.spellings) > MAX_CLASSES:
        return None
    for mark in _LIST_MARKS:
        lists = [text for text in column.texts if mark in text]
        pieces = {canonical(piece) for text in lists for piece in text.split(mark)}
        is_numbers = mark in ",+" and all(re.fullmatch(r"[-+\d.,e ]*", text) for text in lists)
        if len(lists) > 1 and not is_numbers and "" not in pieces and len(pieces & set(column.keys)) >= len(pieces) / 2:
            return mark
    return None


def is_tick(column: Column) -> bool:
    """Whether it has blanks, and one value that isn't no."""
    if len(column.spellings) > FEW or "" not in column.texts:
        return False
    words, _ = column.words
    return len(words) == 1 and truth_value(words[0]) != 0


def read_variables(name: str, column: Column, cells: ColumnRules, findings: Findings) -> list[tuple[Variable, Array]]:
    """Read a column as one variable with its values [N], or as several if it holds lists, vectors or records."""
    mark = cells.separator
    if mark and cells.blank is not None and truth_value(cells.blank) == 0:  # An empty list.
        cells = cells.model_copy(update={"blank": mark})
    column = as_described(column, cells, findings)
    parsed = structures(column) if mark or cells.kind != "categorical" else None
    if parsed is not None:
        lists = labels_in(parsed)
        if lists is not None:
            return _listed_values(name, column, lists, cells)
        inner = ColumnRules(kind=cells.kind)
        fields = fields_in(name, column, parsed).items()
        return [read for field, part in fields for read in read_variables(field, part, inner, findings)]
    if mark:
        lists = [[piece.strip() for piece in text.split(mark) if piece.strip()] for text in column.texts]
        return _listed_values(name, column, lists, cells)
    if not cells.has_settings:
        _refuse_lists_and_ticks(column)
    kind = cells.kind or column.kind()
    refuse_codes_for_unknown(column, cells)
    variable, values = column.read(name, kind)
    if kind == "categorical":
        _note_merges(column, findings)
    return [(replace(variable, group=name.split("::")[0] if "::" in name else ""), values)]


def _refuse_lists_and_ticks(column: Column) -> None:
    mark = list_mark(column)
    if mark:
        fix = f"To make each a binary concept, put `separator: '{mark}'`, or else `kind: categorical`,"
        raise column.error(
            np.array([mark in text for text in column.texts]), f"may list values. {fix} {_IN_A_DESCRIPTION}"
        )
    if is_tick(column) and not fold(column.name).startswith(CONCEPT):
        fix = "may mean no or unknown, beside the column's one value. Put `blank: 0` or `blank: null`"
        raise column.error(np.array(column.texts) == "", f"{fix} {_IN_A_DESCRIPTION}")


def _listed_values(
    name: str, column: Column, lists: list[list[str]], cells: ColumnRules
) -> list[tuple[Variable, Array]]:
    """One binary concept for each value that the spellings list."""
    known = [pieces for pieces, missing in zip(lists, column.missing, strict=True) if not missing]
    spellings = {column.key(piece): piece for pieces in reversed([cells.categories, *known]) for piece in pieces}
    if len(spellings) > MAX_CATEGORIES:
        raise UserError(f"Column '{column.name}' lists {len(spellings):,} values; the limit is {MAX_CATEGORIES}.")
    keys = [set(map(column.key, pieces)) for pieces in lists]
    variables = []
    for key in sorted(spellings):
        present = np.where(column.missing, np.nan, [key in listed for listed in keys]).astype(np.float32)
        variables.append((Variable(f"{name}::{spellings[key]}", group=name), present[column.codes]))
    return variables


def read_target(
    column: Column, cells: ColumnRules, findings: Findings, of_raters: bool = False
) -> tuple[Variable, Array]:
    """Read the target and its values [N]. Only in the rows of raters may a value be unknown, which gives NaN."""
    column = as_described(column, cells, findings, is_target=True)
    if column.missing.any() and not of_raters:
        fix = "put `other: drop` to drop such rows, `blank: NAME` to name their class, or `unknown: []` if it is one,"
        raise column.error(
            column.missing, f"is empty or unknown, and every sample needs a target: {fix} {_IN_A_DESCRIPTION}"
        )
    refuse_codes_for_unknown(column, cells, fix=" and `other: drop`")
    kind = "continuous" if (cells.kind or column.kind(target=True)) == "continuous" else "categorical"
    variable, labels = column.read(fold(column.name), kind, MAX_CLASSES)
    if kind == "categorical":
        _note_merges(column, findings)
    if cells.kind is not None or cells.values is not None:
        return variable, labels
    has_many_classes = len(variable.values) > _MOST_NUMBERED_CLASSES and column.holds_numbers
    if has_many_classes or (kind == "continuous" and len(column.spellings) <= min(10, len(labels) / 10)):
        raise UserError(
            f"Column '{column.name}' holds {len(column.spellings):,} different numbers, such as "
            f"{some(column.texts[:3])}, which may be classes or amounts. Say which: "
            f"--set 'data.categorical={column.name}' or 'data.continuous={column.name}'."
        )
    mark = list_mark(column) if kind == "categorical" else None
    if mark or (kind == "categorical" and structures(column) is not None):
        is_list = np.array([(mark or "[") in text for text in column.texts])
        whole = f"To make each combination a class: --set 'data.categorical={column.name}'."
        raise column.error(is_list, f"lists several classes. {ONE_CLASS_A_SAMPLE} {whole}")
    return variable, labels


def class_order(target: Variable, cells: ColumnRules) -> tuple[str, ...]:
    """Return the classes of an ordinal target from the lowest: by its `categories`, or else as numbers."""
    if cells.kind != ORDINAL:
        return ()
    if not cells.categories and all(re.match(NUMBER, name) for name in target.values):
        return tuple(sorted(target.values, key=float))
    order = tuple(same_value(name, target.values) or name for name in cells.categories)
    lacking = [name for name in target.values if name not in order]
    if lacking:
        raise UserError(
            f"target: List the ordered classes from the lowest under `categories`. It lacks {some(lacking)}."
        )
    return order
