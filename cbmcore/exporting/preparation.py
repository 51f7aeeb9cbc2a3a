"""Checking a user's sample and answers, and turning them into the arrays that an exported network takes."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cbmcore.config.errors import UserError, unknown
from cbmcore.data.dataset import Variable
from cbmcore.data.images.inputs import Region, open_image
from cbmcore.data.images.preprocessing import Preprocessing
from cbmcore.data.recoding import code_of
from cbmcore.data.texts.tokens import Tokeniser
from cbmcore.data.words import fold
from cbmcore.runtime.arrays import Array
from cbmcore.training.network import Blueprint

Sample = str | PathLike[str] | Region | Sequence[float] | Array
_LARGEST_NUMBER = 1e38  # Of float32.


def prepare_image(sample: Sample, preprocessing: Preprocessing) -> Array:
    """Return an image file's pixels [H, W, 3]."""
    if not isinstance(sample, str | PathLike | Region):
        raise UserError("This model takes an image file.")
    file = sample if isinstance(sample, Region) else Path(sample)
    return preprocessing.decode(open_image(file, preprocessing.decoding))


def prepare_text(sample: Sample, tokeniser: Tokeniser) -> Array:
    """Return a text's token ids, cut or padded to the encoder's length."""
    if not isinstance(sample, str) or not sample.strip():
        raise UserError("This model takes a text.")
    if tokeniser.is_unread(sample):
        raise UserError("Most of this text is in letters that the model's encoder doesn't know.")
    return tokeniser([sample], tokeniser.max_tokens)[0]


def prepare_features(sample: Sample, blueprint: Blueprint) -> Array:
    """Return a row of features as float32. Only a feature that was empty somewhere in training may be NaN."""
    if isinstance(sample, str | PathLike | Region) or np.shape(sample) != (blueprint.vector_size,):
        raise UserError(f"This model takes a vector of {blueprint.vector_size} features, or a table of them.")
    values = np.asarray(sample, float)
    is_allowed_gap = np.isnan(values) & np.isin(np.arange(len(values)), blueprint.gaps)
    unusable = np.flatnonzero(~(np.abs(values) < _LARGEST_NUMBER) & ~is_allowed_gap)
    if not unusable.size:
        return np.asarray(sample, np.float32)
    first = unusable[0]
    name = f"'{blueprint.input_names[first]}'" if blueprint.input_names else f"Feature {first}"
    if np.isnan(values[first]):
        raise UserError(f"{name} is empty, as it never was in training.")
    raise UserError(f"{name} is no plain number or known word.")


def parse_answers(corrections: Mapping[str, object], concepts: Sequence[Variable], may_hedge: bool) -> Tensor:
    """Return [K] the code of each concept's answer, and NaN where there is none.

    "Probably" is a fraction between no and yes if `may_hedge` is set, and otherwise the nearer of the two.
    """
    places = {fold(concept.name): place for place, concept in enumerate(concepts)}
    answers = torch.full((len(concepts),), math.nan)
    for name, value in corrections.items():
        if fold(name) not in places:
            raise unknown("concept", name, [concept.name for concept in concepts])
        place = places[fold(name)]
        code = _parse_answer(concepts[place], str(value))
        answers[place] = round(code) if concepts[place].kind == "binary" and not may_hedge else code
    return answers


def _parse_answer(concept: Variable, text: str) -> float:
    code = code_of(text, concept)
    if code is not None and abs(code) < _LARGEST_NUMBER:
        return code
    if concept.kind == "categorical":
        raise unknown(f"value of {concept.name}:", text, concept.values)
    expected = "yes or no" if concept.kind == "binary" else "a number"
    raise UserError(f"{concept.name} takes {expected}, not '{text}'.")
