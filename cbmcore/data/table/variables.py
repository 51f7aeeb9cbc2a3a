"""From a column and what the description says of it to variables, with a finding for every guess on the way."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError, some
from cbmcore.data.dataset import Variable
from cbmcore.data.table.column import FEW, MAX_CATEGORIES, MAX_CLASSES, Column
from cbmcore.data.table.description import ONE_CLASS_A_SAMPLE, Cells
from cbmcore.data.table.findings import Findings, Guess
from cbmcore.data.table.structured import fields_in, labels_in, structures
from cbmcore.data.words import MISSING, canonical, first_match, fold, truth_value

_DROP, _NULL = "drop", ("", "null", "~")
_LIST_MARKS = "|;&+,"


def _with_unknown(column: Column, cells: Cells) -> Column:
    unknown = cells.unknown if cells.unknown is not None else () if cells.exact else MISSING
    return replace(column, unknown=unknown, exact=cells.exact)


def _results(column: Column, cells: Cells, is_target: bool) -> list[str | None]:
    """What each spelling becomes under `values`, `blank` and `other`. None drops its rows."""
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
            result, uncovered[i] = cells.other or "", cells.other is None
        results.append(None if result == _DROP else "" if result in _NULL else result)
    if uncovered.any():
        others = some(f"'{column.texts[i]}'" for i in np.flatnonzero(uncovered))
        raise column.error(
            uncovered, f"is not among its `values`. Add {others}, or say `other: drop` or `other: null`."
        )
    return results


def kept_rows(column: Column, cells: Cells, is_target: bool, findings: Findings) -> Array:
    """[N] false where the description says to drop the row."""
    column = _with_unknown(column, cells)
    dropped = np.array([result is None for result in _results(column, cells, is_target)])
    if dropped.any():
        values = some(f"'{column.texts[i]}'" if column.texts[i] else "blank" for i in np.flatnonzero(dropped))
        findings.notes.append(f"{column.counts[dropped].sum():,} rows were dropped whose '{column.name}' is {values}.")
    return ~dropped[column.codes]


def drops_rows(cells: Cells) -> bool:
    return _DROP in (cells.blank, cells.other, *(cells.values or {}).values())


def _as_described(column: Column, cells: Cells, is_target: bool, findings: Findings) -> Column:
    column = _with_unknown(column, cells)
    if cells.unknown is None and not cells.exact:
        column = _with_look_alikes_kept(column, cells, is_target, findings)
    if len(column.spellings) <= 4 * MAX_CLASSES and not (is_target and cells.other):
        _note_unknown(column, cells, findings)
    if cells.values is None and cells.blank is None and cells.other is None:
        return column
    results = [result or "" for result in _results(column, cells, is_target)]
    ticks = {canonical(result) for result in results} - {"", canonical(cells.blank or "")}
    if cells.values is None and truth_value(cells.blank or "") == 0 and len(ticks) == 1 and not cells.separator:
        results = ["1" if canonical(result) in ticks and truth_value(result) is None else result for result in results]
    changed = np.array([canonical(new) != canonical(old) for old, new in zip(column.texts, results, strict=True)])
    if (changed := changed & np.array(list(map(bool, results)))).any():
        keys = " and ".join(f"`{key}`" for key in ("values", "blank") if getattr(cells, key) is not None) or "`other`"
        findings.notes.append(f"{column.counts[changed].sum():,} cells of '{column.name}' were changed by its {keys}.")
    return replace(column.respelt(results), unknown=(), exact=cells.exact or cells.values is not None)


def _with_look_alikes_kept(column: Column, cells: Cells, is_target: bool, findings: Findings) -> Column:
    """Beside `+`, `-` is no dash. Nor is `NA` a missing class beside `EU` and `SA`."""
    if len(column.spellings) > MAX_CATEGORIES or cells.values is not None:
        return column
    others = [text for text, missing in zip(column.texts, column.missing, strict=True) if not missing]
    if others == ["+"] and "-" in column.texts:
        findings.guessed(Guess.SIGNS, f"{column.counts[column.texts.index('-')]:,} times - in '{column.name}'")
        if is_target:
            return replace(column, unknown=tuple(set(MISSING) - {"-"}))
        return column.respelt([{"+": "1", "-": "0"}.get(text, text) for text in column.texts])
    if is_target and cells.other is None and "NA" in column.texts and all(re.fullmatch("[A-Z]{2}", t) for t in others):
        findings.guessed(
            Guess.NOT_UNKNOWN, f"{column.counts[column.texts.index('NA')]:,} times 'NA' in '{column.name}'"
        )
        return replace(column, unknown=tuple(set(MISSING) - {"na"}))
    return column


def _note_unknown(column: Column, cells: Cells, findings: Findings) -> None:
    for i in np.flatnonzero(column.missing):
        text = column.texts[i]
        case = f"{column.counts[i]:,} times '{text}' in '{column.name}'"
        if text and cells.unknown is not None:
            findings.notes.append(f"By its `unknown`, a value is unknown: {case}.")
        elif text and first_match(text, [value for value in cells.values or () if "*" not in value]) is None:
            findings.guessed(Guess.UNKNOWN, case)


def _note_merges(column: Column, kind: str, findings: Findings) -> None:
    if kind == "binary" or len(column.spellings) > (FEW if kind == "continuous" else 4 * MAX_CLASSES):
        return
    same = defaultdict(list)
    for i in np.flatnonzero(~column.missing):
        same[column.numbers[i] if kind == "continuous" else column.keys[i]].append(i)
    for merged in (spellings for spellings in same.values() if len(spellings) > 1):
        names = " = ".join(f"'{column.texts[i]}' ({column.counts[i]:,})" for i in merged)
        findings.guessed(Guess.SAME_NUMBER if kind == "continuous" else Guess.MERGED, f"{names} in '{column.name}'")


def odd_code(column: Column) -> int | None:
    """The spelling of a number such as −1 or 99 among ordinary whole numbers, which often stands for unknown."""
    known = np.flatnonzero(~np.isnan(column.numbers))
    numbers = column.numbers[known]
    if len(numbers) < 3 or (numbers % 1).any():
        return None
    ordered = np.unique(numbers)
    if ordered[0] in (-1, -9, -99, -999, -9999) and ordered[1] >= 0 and (ordered[0] < -1 or ordered[-1] > 1):
        return int(known[numbers.argmin()])
    if ordered[-1] in (99, 999, 9999) and ordered[-2] < ordered[-1] / 4:
        return int(known[numbers.argmax()])
    return None


def list_mark(column: Column) -> str | None:
    """The separator, if cells combine values that also occur alone."""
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


def read_variables(name: str, column: Column, cells: Cells, findings: Findings) -> list[tuple[Variable, Array]]:
    """One variable with its values [N], or several if the cells are lists, vectors or records."""
    mark = cells.separator
    if mark and cells.blank is not None and truth_value(cells.blank) == 0:  # An empty list.
        cells = cells.model_copy(update={"blank": mark})
    column = _as_described(column, cells, False, findings)
    if (mark or cells.kind != "categorical") and (parsed := structures(column)) is not None:
        if (lists := labels_in(parsed)) is not None:
            return _listed_values(name, column, lists)
        inner = Cells(kind=cells.kind)
        fields = fields_in(name, column, parsed).items()
        return [read for field, part in fields for read in read_variables(field, part, inner, findings)]
    if not mark and cells.kind is None and cells.values is None and (mark := list_mark(column)):
        count = sum(count for text, count in zip(column.texts, column.counts, strict=True) if mark in text)
        findings.guessed(Guess.LISTS, f"{count:,} cells of '{column.name}' at '{mark}'")
    if mark:
        lists = [[piece.strip() for piece in text.split(mark) if piece.strip()] for text in column.texts]
        return _listed_values(name, column, lists)
    kind = cells.kind or column.kind()
    _note_merges(column, kind, findings)
    if is_tick(column) and cells.blank is None:
        findings.guessed(Guess.BLANK, f"{column.counts[column.texts.index('')]:,} in '{column.name}'")
    is_numbers = kind == "continuous" or (kind == "categorical" and all(map(_is_whole, column.words[0])))
    if is_numbers and cells.unknown is None and cells.values is None and (odd := odd_code(column)) is not None:
        findings.guessed(Guess.NOT_UNKNOWN, f"{column.counts[odd]:,} times '{column.texts[odd]}' in '{column.name}'")
    variable, values = column.read(name, kind)
    return [(replace(variable, group=name.split("::")[0] if "::" in name else ""), values)]


def _is_whole(word: str) -> bool:
    return word.removeprefix("-").isdecimal()


def _listed_values(name: str, column: Column, lists: list[list[str]]) -> list[tuple[Variable, Array]]:
    """One binary concept for each value that the spellings list."""
    known = [pieces for pieces, missing in zip(lists, column.missing, strict=True) if not missing]
    spellings = {column.key(piece): piece for pieces in reversed(known) for piece in pieces}
    if len(spellings) > MAX_CATEGORIES:
        raise UserError(f"Column '{column.name}' lists {len(spellings):,} values; the limit is {MAX_CATEGORIES}.")
    keys = [set(map(column.key, pieces)) for pieces in lists]
    variables = []
    for key in sorted(spellings):
        present = np.where(column.missing, np.nan, [key in listed for listed in keys]).astype(np.float32)
        variables.append((Variable(f"{name}::{spellings[key]}", group=name), present[column.codes]))
    return variables


def read_target(column: Column, cells: Cells, findings: Findings, of_raters: bool = False) -> tuple[Variable, Array]:
    """Read the target and its values [N]. Only in the rows of raters may a value be unknown, which gives NaN."""
    if (
        not of_raters
        and cells.blank is None
        and cells.other is None
        and is_tick(column)
        and column.counts[column.missing].sum() > 1
    ):
        findings.guessed(Guess.TICKED_TARGET, f"{column.counts[column.missing].sum():,} in '{column.name}'")
        cells = cells.model_copy(update={"blank": "0"})
    column = _as_described(column, cells, True, findings)
    if column.missing.any() and not of_raters:
        fix = "To drop such rows, put `other: drop` under `target` in a description; if it is a class, `unknown: []`."
        raise column.error(column.missing, f"is empty or unknown, and every sample needs a target. {fix}")
    kind = "continuous" if (cells.kind or column.kind(target=True)) == "continuous" else "categorical"
    variable, labels = column.read(fold(column.name), kind, MAX_CLASSES)
    _note_merges(column, kind, findings)
    if cells.kind is not None:
        return variable, labels
    if len(variable.values) > max(20, len(labels) / 10) and not np.isnan(column.numbers).any():
        raise UserError(
            f"Column '{column.name}' holds {len(variable.values):,} different whole numbers, which may be classes "
            f"or amounts. Say which: --set 'data.categorical={column.name}' or 'data.continuous={column.name}'."
        )
    if kind == "continuous" and len(column.spellings) <= min(10, len(labels) / 10):
        findings.guessed(Guess.FEW_NUMBERS, f"'{column.name}' has only the values {some(sorted(column.texts), 10)}")
    if kind == "categorical" and cells.values is None:
        _refuse_lists(column)
    return variable, labels


def _refuse_lists(target: Column) -> None:
    if (mark := list_mark(target)) or structures(target) is not None:
        is_list = np.array([(mark or "[") in text for text in target.texts])
        whole = f"To make each combination a class: --set 'data.categorical={target.name}'."
        raise target.error(is_list, f"lists several classes. {ONE_CLASS_A_SAMPLE} {whole}")
