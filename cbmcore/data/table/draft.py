"""Drafting a description from a table, with a comment at each guess."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from cbmcore.base.errors import UserError, some, unknown
from cbmcore.data.dataset import Variable
from cbmcore.data.decoding import IMAGE_SUFFIXES
from cbmcore.data.table.column import MAX_CATEGORIES, Column
from cbmcore.data.table.description import SPLIT_WORDS
from cbmcore.data.table.roles import FEATURE, NUISANCE
from cbmcore.data.table.structured import structures
from cbmcore.data.table.subjects import subject_columns
from cbmcore.data.table.variables import is_tick, list_mark, odd_code
from cbmcore.data.table_formats import read_table
from cbmcore.data.text_table import Layout, TextTable, is_text
from cbmcore.data.words import fold, truth_value

_TARGET_NAMES = ("label", "target", "class", "diagnosis", "y")
_MASK_NAMES = r"(?i)mask|segm|(?<![a-z])(seg|gt|roi)(?![a-z])|ground.?truth|contour|overlay|thumb|tumou?r"
_SUBJECT_NAMES = r"(?i)^(patient|subject)$|(patient|subject|lesion|case|person|user)[ _-]?(id|no|number)$"
_SPLIT_NAMES = ("split", "partition", "set", "subset")


def _text(value: str) -> str:
    """As a YAML scalar."""
    return value if re.fullmatch(r"\w[\w./-]*", value) else json.dumps(value, ensure_ascii=not value.isprintable())


def _list(values: list[str]) -> str:
    return f"[{', '.join(map(_text, values))}]"


def _line(entry: str, guess: str) -> str:
    comment = "".join(letter if letter.isprintable() else " " for letter in guess)
    return f"{entry}  # {comment}"


def _sample(column: Column) -> str:
    return some((text[:30] for text in column.texts[:7] if text), 6)


def draft(table_path: Path, folder: Path, target: str | None, encoding: str, decimal: str) -> str:
    """For a description in `folder`."""
    layout = Layout([target] if target else [], encoding, encoding_flag="--set data.encoding=", decimal=decimal)
    table = read_table(table_path, layout)
    typed = [name for name, cells in table.columns.items() if not is_text(cells)]
    unassigned = {name: Column.of(table, name, decimal) for name in table.columns if name not in typed}
    relative = Path(os.path.relpath(table_path, folder))
    lines = ["# A draft. Each comment marks a guess: check it, then run `cbmsweep describe --data THIS_FILE`."]
    lines.append(f"table: {_text(relative.as_posix())}")
    lines += [
        f"{key}: {_text(v)}"
        for key, v in (("encoding", encoding), ("decimal", decimal))
        if v not in ("utf-8-sig", "auto")
    ]
    target_column, target_line = _target(unassigned, target)
    lines += [target_line, *_split(unassigned)]
    inputs = _typed_inputs(table, typed) or _inputs(unassigned, relative.parent)
    lines += inputs or ["# It has no inputs yet. Add `image`, `text` or `features`."]
    lines += _group(table, unassigned, target_column)
    nuisances = [unassigned.pop(name) for name in list(unassigned) if fold(name).startswith(NUISANCE)]
    lines += ["concepts:", *map(_concept, unassigned.values())]
    lines += ["nuisances:", *map(_concept, nuisances)] if nuisances else []
    return "\n".join(lines) + "\n"


def _named(unassigned: dict[str, Column], names: tuple[str, ...]) -> Column | None:
    by_key = {fold(name): name for name in unassigned}
    return next((unassigned.pop(by_key[name]) for name in names if name in by_key), None)


def _target(unassigned: dict[str, Column], given: str | None) -> tuple[Column, str]:
    column = _named(unassigned, (fold(given),) if given else _TARGET_NAMES)
    if given and column is None:
        raise unknown("column in data.target:", given, unassigned)
    guess = "by its name" if column else "only because it is the last column"
    column = column or unassigned.pop(list(unassigned)[-1])
    if is_tick(column):
        return column, _line(f"target: {{column: {_text(column.name)}, blank: 0}}", f"{guess}. A blank is taken for no")
    if list_mark(column):
        entry = f"target: {{column: {_text(column.name)}, kind: categorical}}"
        return column, _line(entry, f"{guess}. Its cells list several labels, so each combination is taken for a class")
    if unlabelled := column.counts[column.missing].sum():
        words = some(repr(column.texts[i]) for i in np.flatnonzero(column.missing))
        entry = f"target: {{column: {_text(column.name)}, other: drop}}"
        return column, _line(entry, f"{guess}. This drops {unlabelled:,} rows with {words}; `unknown: []` keeps a word")
    return column, _line(f"target: {_text(column.name)}", f"{guess}: {_sample(column)}")


def _group(table: TextTable, unassigned: dict[str, Column], target: Column) -> list[str]:
    classes = Variable("", "categorical", tuple(target.texts[:MAX_CATEGORIES]))
    found = subject_columns(table, list(unassigned), classes, target.codes, None)
    guesses = [(candidate.column.name, str(candidate)) for candidate in found]
    for name, column in unassigned.items():
        if (
            re.search(_SUBJECT_NAMES, name)
            and len(column.spellings) >= 10
            and (column.counts[~column.missing] > 1).any()
        ):
            guesses.append((name, "by its name, and because its values repeat"))
    return [_line(f"group: {_text(unassigned.pop(name).name)}", guess) for name, guess in guesses[:1]]


def _typed_inputs(table: TextTable, names: list[str]) -> list[str]:
    for name in names:
        if "binary" in str(table.columns[name].type):
            return [_line(f"image: {_text(name)}", "it holds files")]
        if "float" in str(table.columns[name].type) or "double" in str(table.columns[name].type):
            return [_line(f"features: {_list([name])}", "it holds vectors")]
    return []


def _split(unassigned: dict[str, Column]) -> list[str]:
    worded = [
        name
        for name, candidate in unassigned.items()
        if len(candidate.spellings) < 9 and set(candidate.keys) <= SPLIT_WORDS.keys()
    ]
    if worded:
        return [_line(f"split: {_text(unassigned.pop(worded[0]).name)}", "by its values")]
    column = _named(unassigned, _SPLIT_NAMES)
    if column is None or not 2 <= len(column.texts) <= 3:
        return []
    splits = ("train", "val", "test") if len(column.texts) == 3 else ("train", "test")
    values = ", ".join(f"{_text(text)}: {split}" for text, split in zip(sorted(column.texts), splits, strict=True))
    return [_line(f"split: {{column: {_text(column.name)}, values: {{{values}}}}}", "the usual order of such codes")]


def _inputs(unassigned: dict[str, Column], folder: Path) -> list[str]:
    if features := [unassigned.pop(name).name for name in list(unassigned) if fold(name).startswith(FEATURE)]:
        return [_line('features: ["feature:*"]', f"{len(features):,} columns, by their names")]
    images = [
        candidate
        for candidate in unassigned.values()
        if candidate.spellings[0].as_py().lower().endswith(IMAGE_SUFFIXES)
    ]
    if images or ((named := _named(dict(unassigned), ("image",))) and (images := [named])):
        column = max(
            images,
            key=lambda found: (not re.search(_MASK_NAMES, f"{found.name} {found.texts[0]}"), len(found.texts[0])),
        )
        others = [unassigned.pop(found.name).name for found in images if found is not column]
        guess = f"paths from this file's folder, such as {unassigned.pop(column.name).texts[0][:60]}"
        guess += f". Other candidates: {', '.join(others)}" if others else ""
        return [_line(f"image: {_text((folder / f'{{{column.name}}}').as_posix())}", guess)]
    for column in unassigned.values():
        if np.mean([len(text.split()) for text in column.spellings[:100].to_pylist()]) >= 6:
            return [_line(f"text: {_text(unassigned.pop(column.name).name)}", "it holds sentences")]
    measured = [name for name, candidate in unassigned.items() if _holds_measurements(candidate)]
    for name in measured:
        del unassigned[name]
    return [_line(f"features: {_list(measured)}", "they hold fractions, and nothing else could be an input")] * bool(
        measured
    )


def _holds_measurements(column: Column) -> bool:
    try:
        return column.kind() == "continuous" and not column.missing.any() and bool((column.numbers % 1).any())
    except UserError:
        return False


def _concept(column: Column) -> str:
    name = _text(column.name)
    try:
        settings, guess = _settings(column)
    except UserError as error:
        return _line(f"  # {name}:", f"left out. {error}")
    return _line(f"  {name}: {{{settings}}}", guess)


def _settings(column: Column) -> tuple[str, str]:
    if structures(column) is not None:
        return "", f"lists or records, each value of which becomes a concept: {column.texts[0][:60]}"
    if is_tick(column):
        return "blank: 0", "one value or a blank, so a blank is taken for no"
    if mark := list_mark(column):
        return f"separator: {_text(mark)}", f"lists, such as {next(text for text in column.texts if mark in text)[:60]}"
    if column.missing.all() or len(column.spellings) > MAX_CATEGORIES:
        column.read(column.name, column.kind())  # Refuses an empty column, an id and free text.
    odd = _odd_words(column)
    if odd:
        column = replace(column, unknown=(*(column.texts[i] for i in np.flatnonzero(column.missing)), *odd))
    kind = column.kind()
    is_whole = kind == "categorical" or not (np.nan_to_num(column.numbers) % 1).any()
    if is_whole and len(column.spellings) == len(column.codes) >= 10:
        raise UserError("Every row has its own value, as with an id.")
    if odd:
        return f"unknown: {_list([word for word in column.unknown if word])}", f"{kind}, if {some(odd)} means unknown"
    return "", f"{kind}: {_sample(column)}"


def _odd_words(column: Column) -> list[str]:
    """A word or two among numbers, or beside yes and no, and a code such as −1."""
    known = np.flatnonzero(~column.missing)
    if len(known) <= MAX_CATEGORIES:
        is_plain = np.array([truth_value(text) is not None for text in column.texts]) | ~np.isnan(column.numbers)
        words = [i for i in known if not is_plain[i]]
        if (
            0 < len(words) <= 2
            and column.counts[words].sum() < len(column.codes) / 3
            and len(column.texts[words[0]]) > 1
        ):
            return [column.texts[i] for i in words]
        if {"-1", "0"} <= set(column.keys) <= {"-1", "0", "1", ""}:
            return [column.texts[column.keys.index("-1")]]
    code = odd_code(column)
    return [] if code is None else [column.texts[code]]
