"""Drafting a description from a table, with a comment at each guess."""

import json
import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from cbmcore.config.errors import UserError, some, unknown
from cbmcore.data.tables.column import MAX_CATEGORIES, Column
from cbmcore.data.tables.description import CONCEPT, FEATURE, NUISANCE, SPLIT_WORDS
from cbmcore.data.tables.formats.parsers import read_table
from cbmcore.data.tables.formats.text_table import Layout, TextTable, is_text
from cbmcore.data.tables.structured import structures
from cbmcore.data.tables.unassigned import Role, likely_role
from cbmcore.data.tables.variables import code_for_unknown, is_tick, list_mark
from cbmcore.data.words import fold, truth_value

_TARGET_NAMES = ("label", "target", "class", "diagnosis", "y")
_MASK_NAMES = r"(?i)mask|segm|(?<![a-z])(seg|gt|roi)(?![a-z])|ground.?truth|contour|overlay|thumb|tumou?r"
_SPLIT_NAMES = ("split", "partition", "set", "subset")
Columns = dict[str, Column]
"""Those that the draft hasn't placed yet, by name."""


def _yaml_scalar(value: str) -> str:
    """Quote a text if YAML needs that."""
    return value if re.fullmatch(r"\w[\w./-]*", value) else json.dumps(value, ensure_ascii=not value.isprintable())


def _yaml_list(values: list[str]) -> str:
    return f"[{', '.join(map(_yaml_scalar, values))}]"


def _commented(entry: str, guess: str) -> str:
    comment = "".join(letter if letter.isprintable() else " " for letter in guess)
    return f"{entry}  # {comment}"


def _examples(column: Column) -> str:
    return some((text[:30] for text in column.spellings[:7].to_pylist() if text), 6)


def draft(table_path: Path, folder: Path, target: str | None, encoding: str, decimal: str) -> str:
    """Return the text of a description that will lie in `folder`."""
    layout = Layout([target] if target else [], encoding, encoding_flag="--set data.encoding=", decimal=decimal)
    table = read_table(table_path, replace(layout, keeps_doubtful_rows=True))
    relative = Path(os.path.relpath(table_path, folder))
    lines = ["# A draft. Each comment marks a guess: check it, then run `cbmsweep describe --data THIS_FILE`."]
    settings = {"table": relative.as_posix(), "encoding": encoding, "decimal": decimal}
    lines += [f"{key}: {_yaml_scalar(value)}" for key, value in settings.items() if value not in ("utf-8-sig", "auto")]
    if table.doubts:
        ends = ["last" if row else "first" for row in table.doubts]
        lines.append(
            _commented(f"skip_rows: {_yaml_list(ends)}", f"that may hold {' and '.join(table.doubts.values())}")
        )
        table = read_table(table_path, replace(layout, skip_rows=ends))

    columns = {name: Column.of(table, name, decimal) for name, cells in table.columns.items() if is_text(cells)}
    target_column = _target(columns, target)
    lines += [_target_line(target_column), *_split(columns)]
    rater = _pop_named(columns, ("rater",))
    if rater:
        lines.append(_commented(f"rater: {_yaml_scalar(rater.name)}", "by its name"))
    by_role: dict[Role | None, list[str]] = defaultdict(list)
    for name, column in columns.items():
        if not fold(name).startswith((CONCEPT, FEATURE, NUISANCE)) and "::" not in name:
            by_role[likely_role(column, tuple(target_column.texts))].append(name)
    lines += _inputs(table, columns, by_role, relative.parent)
    lines += _other_roles(columns, by_role)
    nuisances = [columns.pop(name) for name in list(columns) if fold(name).startswith(NUISANCE)]
    lines += ["concepts:", *map(_entry, columns.values())]
    lines += ["nuisances:", *map(_entry, nuisances)] if nuisances else []
    return "\n".join(lines) + "\n"


def _pop_named(columns: Columns, names: tuple[str, ...]) -> Column | None:
    by_key = {fold(name): name for name in columns}
    return next((columns.pop(by_key[name]) for name in names if name in by_key), None)


def _target(columns: Columns, given: str | None) -> Column:
    """Pick the target's column. Without a name to go by, it is the last one."""
    column = _pop_named(columns, (fold(given),) if given else _TARGET_NAMES)
    if given and column is None:
        raise unknown("column in data.target:", given, columns)
    return column or columns.pop(list(columns)[-1])


def _target_line(column: Column) -> str:
    unlabelled = [column.texts[i] for i in np.flatnonzero(column.missing)]
    code = code_for_unknown(column)
    if code is not None:
        unlabelled.append(column.texts[code])
    if is_tick(column):
        settings = ", blank: 0"
        guess = "a blank is taken for no"
    elif unlabelled:
        settings = f", unknown: {_yaml_list(list(filter(None, unlabelled)))}, other: drop"
        guess = f"this drops the rows with {some(map(repr, unlabelled))}. `unknown: []` keeps a word as a class"
    else:
        is_amount = column.holds_numbers and len(column.spellings) > 20
        settings = f", kind: {'continuous' if is_amount else 'categorical'}"
        guess = _examples(column)
    return _commented(f"target: {{column: {_yaml_scalar(column.name)}{settings}}}", guess)


def _split(columns: Columns) -> list[str]:
    for name, candidate in columns.items():
        if len(candidate.spellings) < 9 and set(candidate.keys) <= SPLIT_WORDS.keys():
            return [_commented(f"split: {_yaml_scalar(columns.pop(name).name)}", "by its values")]
    column = _pop_named(columns, _SPLIT_NAMES)
    if column is None or not 2 <= len(column.texts) <= 3:
        return []
    splits = ("train", "val", "test") if len(column.texts) == 3 else ("train", "test")
    values = ", ".join(
        f"{_yaml_scalar(text)}: {split}" for text, split in zip(sorted(column.texts), splits, strict=True)
    )
    return [
        _commented(
            f"split: {{column: {_yaml_scalar(column.name)}, values: {{{values}}}}}", "the usual order of such codes"
        )
    ]


def _inputs(table: TextTable, columns: Columns, by_role: dict[Role | None, list[str]], folder: Path) -> list[str]:
    for name, cells in table.columns.items():
        if "binary" in str(cells.type):
            return [_commented(f"image: {_yaml_scalar(name)}", "it holds files")]
        if "float" in str(cells.type) or "double" in str(cells.type):
            return [_commented(f"features: {_yaml_list([name])}", "it holds vectors")]
    features = [columns.pop(name) for name in list(columns) if fold(name).startswith(FEATURE)]
    if features:
        coded = [_entry(column) for column in features if code_for_unknown(column, is_feature=True) is not None]
        return [
            _commented("features:", "by their names"),
            _commented('  "feature:*":', f"{len(features):,} columns"),
            *coded,
        ]
    files = by_role[Role.FILES] or [name for name in columns if fold(name) == "image"]
    if files:
        image = max(
            files, key=lambda name: (not re.search(_MASK_NAMES, name + columns[name].texts[0]), -files.index(name))
        )
        guess = f"paths from this file's folder, such as {columns.pop(image).texts[0][:60]}"
        return [_commented(f"image: {_yaml_scalar((folder / f'{{{image}}}').as_posix())}", guess)]
    for name, column in columns.items():
        if np.mean([len(text.split()) for text in column.spellings[:100].to_pylist()]) >= 6 or fold(name) == "text":
            return [_commented(f"text: {_yaml_scalar(columns.pop(name).name)}", "it holds sentences")]
    if by_role[Role.NUMBERS]:
        entries = [_entry(columns.pop(name)) for name in by_role[Role.NUMBERS]]
        return [_commented("features:", "they hold numbers, and nothing else could be an input"), *entries]
    return ["# It has no inputs yet. Add `image`, `text` or `features`."]


def _other_roles(columns: Columns, by_role: dict[Role | None, list[str]]) -> list[str]:
    """Draft the subject, the time, the box and the ignored columns.

    Many numbers are left to be concepts. Many words may name subjects, which is the safer guess.
    """
    lines = []
    subjects = [name for name in by_role[Role.SUBJECT] + by_role[Role.CATEGORIES] if name in columns]
    for key, names in (("group", subjects), ("time", by_role[Role.TIME])):
        if names and not list_mark(columns[names[0]]):
            lines.append(_commented(f"{key}: {_yaml_scalar(names[0])}", _examples(columns.pop(names[0]))))
    if len(by_role[Role.BOX]) == 4 and by_role[Role.FILES]:
        sized = re.search(r"(?i)w$|width", by_role[Role.BOX][2])
        sides = ("left", "top", *(("width", "height") if sized else ("right", "bottom")))
        corners = (
            f"{side}: {_yaml_scalar(columns.pop(name).name)}"
            for side, name in zip(sides, by_role[Role.BOX], strict=True)
        )
        lines.append(_commented(f"box: {{{', '.join(corners)}}}", "in pixels, by their names and their order"))
    unused = [(name, role) for role, names in by_role.items() for name in names if name in columns]
    ignored = [(name, role) for name, role in unused if role not in (None, Role.NUMBERS, Role.CATEGORIES) and role]
    entries = [_commented(f"  - {_yaml_scalar(columns.pop(name).name)}", f"it {role.value}") for name, role in ignored]
    return [*lines, _commented("ignore:", "no concepts"), *entries] if entries else lines


def _entry(column: Column) -> str:
    name = _yaml_scalar(column.name)
    try:
        settings, guess = _settings(column)
    except UserError as error:
        return _commented(f"  # {name}:", f"left out. {error}")
    return _commented(f"  {name}: {{{settings}}}", guess)


def _settings(column: Column) -> tuple[str, str]:
    if structures(column) is not None:
        return "", f"lists or records, each value of which becomes a concept: {column.texts[0][:60]}"
    if is_tick(column):
        return "blank: 0", "one value or a blank, so a blank is taken for no"
    mark = list_mark(column)
    if mark:
        return (
            f"separator: {_yaml_scalar(mark)}",
            f"lists, such as {next(text for text in column.texts if mark in text)[:60]}",
        )
    odd = _odd_words(column)
    if odd:
        column = replace(column, unknown=(*(column.texts[i] for i in np.flatnonzero(column.missing)), *odd))
    kind = column.read(column.name, column.kind())[0].kind
    if odd:
        return (
            f"unknown: {_yaml_list([word for word in column.unknown if word])}",
            f"{kind}, if {some(odd)} means unknown",
        )
    return "", f"{kind}: {_examples(column)}"


def _odd_words(column: Column) -> list[str]:
    """Find the spellings that may mean unknown: a word or two among numbers or beside yes and no, or a code."""
    known = np.flatnonzero(~column.missing)
    if len(known) <= MAX_CATEGORIES:
        is_plain = np.array([truth_value(text) is not None for text in column.texts]) | ~np.isnan(column.numbers)
        words = [i for i in known if not is_plain[i]]
        is_rare = column.counts[words].sum() < len(column.codes) / 3
        if 0 < len(words) <= 2 and is_rare and len(column.texts[words[0]]) > 1:
            return [column.texts[i] for i in words]
    code = code_for_unknown(column)
    return [] if code is None else [column.texts[code]]
