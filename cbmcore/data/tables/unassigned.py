"""Columns without a role. One is a concept only if it plainly is: binary, or a few values that many rows share.

Any other stops the command. Its likely role serves only that message and a drafted description, where the user sees it.
"""

import re
from enum import Enum

import numpy as np

from cbmcore.config.errors import some
from cbmcore.data.images.decoding import IMAGE_SUFFIXES
from cbmcore.data.tables.column import Column
from cbmcore.data.tables.structured import fields_in, labels_in, structures
from cbmcore.data.words import NUMBER, canonical, truth_value

_MOST_VALUES = 20
_LEAST_ROWS_A_VALUE = 4
_PEOPLE = r"patient|subject|participant"
_SUBJECTS = rf"{_PEOPLE}|pat|pt|lesion|case|person|user|donor|animal|slide|study|video|speaker|author"
_SUBJECT_NAME = rf"^({_PEOPLE}|mrn|pid)$|(^| )({_SUBJECTS}) ?(id|no|num|number|code|name|uid)$"
_TIME_NAME = r"(^| )(date|time|timestamp|datetime|year|taken|created)( |$)"
_BOX_NAME = r"^(b?box ?)?([xy] ?(min|max|[012])?|left|top|right|bottom|w|h|width|height)$|^b?box(es)?$"
_VOTE_NAME = r"(^| )(rater|annotator|reader|labell?er|worker|coder|judge|vote)s? ?\w{0,2}$"
_WEIGHT_NAME = r"^((sample|sampling|class|instance|row|survey) ?)?weights?$"
_DATE = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T]|$)|^1\d{9}(\d{3})?$"


class Role(Enum):
    """What a column is likely to be, with the key of a description that says so."""

    SUBJECT = "may name subjects, such as patients: `group`"
    ROW_ID = "may be an id or free text: `ignore`, or `text`"
    TIME = "may be a time, by which the splits should be cut: `time`"
    FILES = "may name files: `image` or `ignore`"
    BOX = "may belong to a box around the sample: `box`"
    WEIGHT = "may hold sample weights, which cbmsweep doesn't support: `ignore`"
    VOTES = "may hold a rater's vote on the class, which is no concept: `ignore`, or give each rater a row"
    NUMBERS = "holds many numbers: `features`, `concepts` or `ignore`"
    CATEGORIES = "has many values: `concepts`, `group` or `ignore`"


def _words_of(name: str) -> str:
    """Split a name into words, so that `PatientID` and `patient_id` both become `patient id`."""
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().casefold()


def is_named_like_a_subject(name: str) -> bool:
    return re.search(_SUBJECT_NAME, _words_of(name)) is not None


def repeated_rows(column: Column) -> int:
    """Count the rows that share their value with another."""
    counts = column.counts[~column.missing]
    return int(counts[counts > 1].sum())


def likely_role(column: Column, classes: tuple[str, ...]) -> Role | None:
    """Guess a column's role, for a message. Return None if it plainly holds a concept."""
    name = _words_of(column.name)
    if re.search(_VOTE_NAME, name):
        return Role.VOTES
    sample = [column.spellings[i].as_py() for i in np.flatnonzero(~column.missing)[:100]]
    if all(truth_value(text) is not None for text in sample) and len(sample) < 100:
        return None
    is_numeric = all(re.match(NUMBER, text.replace(",", ".")) for text in sample)
    repeats = repeated_rows(column)
    if is_named_like_a_subject(column.name) or name.split()[-1:] == ["id"]:
        return Role.SUBJECT if repeats else Role.ROW_ID
    if all(re.search(_DATE, text) for text in sample) or (is_numeric and re.search(_TIME_NAME, name)):
        return Role.TIME
    if all(text.lower().endswith(IMAGE_SUFFIXES) for text in sample):
        return Role.FILES
    if re.search(_BOX_NAME, name) and (is_numeric or sample[0].startswith("[")):
        return Role.BOX
    if is_numeric and re.search(_WEIGHT_NAME, name):
        return Role.WEIGHT
    if not is_numeric and len(sample) > 1 and set(map(canonical, sample)) <= set(map(canonical, classes)):
        return Role.VOTES
    if _has_few_values(column):
        return None
    if is_numeric and (repeats or not all(text.isdecimal() for text in sample)):
        return Role.NUMBERS
    return Role.CATEGORIES if repeats else Role.ROW_ID


def _has_few_values(column: Column) -> bool:
    """Return whether many rows share a few values. Lists and records are judged by what they list."""
    if len(column.spellings) <= 5 * _MOST_VALUES:
        values = len(column.words[0])
        if values <= 2 or values <= min(_MOST_VALUES, column.counts[~column.missing].sum() / _LEAST_ROWS_A_VALUE):
            return True
    parsed = structures(column)
    if parsed is None:
        return False
    return labels_in(parsed) is not None or all(map(_has_few_values, fields_in(column.name, column, parsed).values()))


def described(column: Column, role: Role) -> str:
    """Return the column's line in the message that stops the command."""
    examples = some(repr(text[:30]) for text in column.spellings.filter(~column.missing)[:3].to_pylist())
    return f"'{column.name}' ({(~column.missing).sum():,} values, such as {examples}) {role.value}."
