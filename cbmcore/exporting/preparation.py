"""Checking a user's sample and answers, and turning them into the arrays that an exported network takes."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbmcore.config.errors import UserError, some, unknown
from cbmcore.data.dataset import Variable
from cbmcore.data.images.inputs import Region, open_image
from cbmcore.data.images.preprocessing import Preprocessing
from cbmcore.data.recoding import code_of
from cbmcore.data.texts.tokens import Tokeniser, trimmed
from cbmcore.data.words import fold
from cbmcore.models.encoders.joined_encoders import PRESENT, input_key
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.runtime.arrays import Array
from cbmcore.training.network import Blueprint

OneSample = str | PathLike[str] | Region | Sequence[float] | Array
Sample = OneSample | Mapping[str, OneSample | None]
PreparedSample = Array | dict[str, Array]
_LARGEST_NUMBER = 1e38  # Of float32.


class Preparer:
    """Turns a sample into what one export's network takes. `tokeniser` is the definition of its text's tokeniser."""

    def __init__(self, blueprint: Blueprint, tokeniser: str) -> None:
        self.parts = blueprint.each_input
        self._has_several = bool(blueprint.parts)
        self._feature_names = blueprint.input_names
        self._tokeniser = next((part.tokeniser(tokeniser) for part in self.parts if part.reads == "text"), None)

    def split(self, sample: Sample) -> list[tuple[Pipeline, OneSample | None]]:
        """Pair each of the model's inputs with what a sample has for it."""
        names = [part.name for part in self.parts]
        if not isinstance(sample, Mapping):
            if self._has_several:
                raise UserError(f"This model takes a table, or in Python a mapping, with the inputs {some(names)}.")
            return [(self.parts[0], sample)]
        if not self._has_several:
            raise UserError("This model takes one input, and not a mapping of several.")
        given = {fold(name): value for name, value in sample.items()}
        for name in given.keys() - set(names):
            raise unknown("input", name, names)
        return [(part, given.get(part.name)) for part in self.parts]

    def is_cut(self, sample: Sample) -> bool:
        texts = [value for part, value in self.split(sample) if part.reads == "text" and isinstance(value, str)]
        return any(self._tokeniser and self._tokeniser.is_cut(text) for text in texts)

    def __call__(self, sample: Sample) -> PreparedSample:
        pairs = self.split(sample)
        arrays = [self._missing(part) if value is None else self._one(part, value) for part, value in pairs]
        if not self._has_several:
            return arrays[0]
        is_present = np.array([value is not None for _, value in pairs]) & [not np.isnan(a).all() for a in arrays]
        if not is_present.any():
            raise UserError("This case has no input at all.")
        return {input_key(place): array for place, array in enumerate(arrays)} | {PRESENT: is_present}

    def _one(self, part: Pipeline, sample: OneSample) -> Array:
        if part.preprocessing:
            return _pixels(sample, part.preprocessing)
        if self._tokeniser and part.reads == "text":
            return _tokens(sample, self._tokeniser)
        return _features(sample, part, self._feature_names)

    def _missing(self, part: Pipeline) -> Array:
        """Return a stand-in for an input that a case lacks. The network is told that it is one."""
        if part.reads == "features":
            return self._one(part, np.full(part.vector_size, np.nan))
        if not part.gaps:
            raise UserError(f"'{part.name or 'The input'}' is missing, as it never was in training.")
        if part.preprocessing:
            return np.zeros((*part.preprocessing.stored, 3), np.uint8)
        assert self._tokeniser
        return self._tokeniser(["none"], self._tokeniser.max_tokens)[0]


def as_batch(prepared: Sequence[PreparedSample], device: torch.device) -> Tensor | dict[str, Tensor]:
    """Stack prepared samples. Tokens lose the padding that all of them have."""

    def stacked(arrays: Sequence[Any]) -> Tensor:
        batch = np.stack(arrays)
        return torch.from_numpy(trimmed(batch) if batch.dtype == np.int32 else batch).to(device)

    if isinstance(prepared[0], dict):
        return {name: stacked([sample[name] for sample in prepared]) for name in prepared[0]}
    return stacked(prepared)


def _pixels(sample: OneSample, preprocessing: Preprocessing) -> Array:
    """Return an image file's pixels [H, W, 3]."""
    if not isinstance(sample, str | PathLike | Region):
        raise UserError("This model takes an image file.")
    file = sample if isinstance(sample, Region) else Path(sample)
    return preprocessing.decode(open_image(file, preprocessing.decoding))


def _tokens(sample: OneSample, tokeniser: Tokeniser) -> Array:
    """Return a text's token ids, cut or padded to the encoder's length."""
    if not isinstance(sample, str) or not sample.strip():
        raise UserError("This model takes a text.")
    if tokeniser.is_unread(sample):
        raise UserError("Most of this text is in letters that the model's encoder doesn't know.")
    return tokeniser([sample], tokeniser.max_tokens)[0]


def _features(sample: OneSample, part: Pipeline, names: Sequence[str]) -> Array:
    """Return a row of features as float32. Only a feature that was empty somewhere in training may be NaN."""
    if isinstance(sample, str | PathLike | Region) or np.shape(sample) != (part.vector_size,):
        raise UserError(f"This model takes a vector of {part.vector_size} features, or a table of them.")
    values = np.asarray(sample, float)
    is_allowed_gap = np.isnan(values) & np.isin(np.arange(len(values)), part.gaps)
    unusable = np.flatnonzero(~(np.abs(values) < _LARGEST_NUMBER) & ~is_allowed_gap)
    if not unusable.size:
        return np.asarray(sample, np.float32)
    first = unusable[0]
    name = f"'{names[first]}'" if names else f"Feature {first}"
    if np.isnan(values[first]):
        raise UserError(f"{name} is empty, as it never was in training.")
    raise UserError(f"{name} is no plain number or known word.")


def parse_answers(corrections: Mapping[str, object], concepts: Sequence[Variable], may_hedge: bool) -> Tensor:
    """Return [K] the code of each concept's answer, and NaN where there is none.

    "Probably" is a fraction between no and yes if `may_hedge` is set, and otherwise the nearer of the two.
    """
    answers = torch.full((len(concepts),), math.nan)
    for name, value in corrections.items():
        place = place_of(name, concepts)
        code = _parse_answer(concepts[place], str(value))
        answers[place] = round(code) if concepts[place].kind == "binary" and not may_hedge else code
    return answers


def place_of(name: str, concepts: Sequence[Variable]) -> int:
    """Find a concept by its name, in any letter case."""
    names = [concept.name for concept in concepts]
    if name in names:
        return names.index(name)
    folded = list(map(fold, names))
    if fold(name) not in folded:
        raise unknown("concept", name, names)
    return folded.index(fold(name))


def _parse_answer(concept: Variable, text: str) -> float:
    code = code_of(text, concept)
    if code is not None and abs(code) < _LARGEST_NUMBER:
        return code
    if concept.kind == "categorical":
        raise unknown(f"value of {concept.name}:", text, concept.values)
    expected = "yes or no" if concept.kind == "binary" else "a number"
    raise UserError(f"{concept.name} takes {expected}, not '{text}'.")
