"""From texts to the token ids that an encoder reads."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from cbmcore.config.digests import digest
from cbmcore.data.texts.inputs import Texts
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.cache import cached_json, cached_rows
from cbmcore.runtime.progress import progress

PADDING = -1
_CHUNK = 2048


class Survey(NamedTuple):
    """What a tokeniser makes of some texts."""

    longest: int
    """The most tokens that a text keeps."""
    cut: int
    """How many texts are too long."""
    unread: list[int]
    """The positions of the texts most of whose letters become the unknown token."""
    unknown_share: float
    """Of all tokens, without those that the tokeniser adds."""


@dataclass(frozen=True)
class Tokeniser:
    """A tokeniser of the tokenizers library, with the length at which it cuts a text."""

    definition: str
    """JSON for the tokenizers library."""
    max_tokens: int
    prompt: str = ""
    """What stands before every text."""

    @cached_property
    def _library(self) -> Any:
        from tokenizers import Tokenizer

        tokeniser = Tokenizer.from_str(self.definition)
        tokeniser.no_padding()
        tokeniser.enable_truncation(self.max_tokens)
        return tokeniser

    @cached_property
    def _unknown_id(self) -> int | None:
        """None if it can spell any text. CLIP's tokeniser names its end mark, which no text's letters become."""
        model = json.loads(self.definition)["model"]
        return self._library.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    def _own_tokens(self, encoding: Any) -> list[tuple[bool, int]]:
        """Return, for each token of the text itself, whether it is unknown and how many letters it stands for."""
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        return [(token == self._unknown_id, end - start) for token, (start, end) in tokens if end > len(self.prompt)]

    def is_cut(self, text: str) -> bool:
        return bool(self._encode([text])[0].overflowing)

    def is_unread(self, text: str) -> bool:
        return _is_mostly_unknown(self._own_tokens(self._encode([text])[0]))

    def _encode(self, texts: Sequence[str]) -> list[Any]:
        return self._library.encode_batch([self.prompt + text for text in texts])

    def __call__(self, texts: Sequence[str], width: int = 0) -> Array:
        """int32 [N, L], padded to the longest or to `width`."""
        rows = [encoding.ids for encoding in self._encode(texts)]
        ids = np.full((len(rows), max(width, *map(len, rows), 1)), PADDING, np.int32)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        return ids

    def _chunks(self, texts: Texts, task: str) -> Iterator[list[str]]:
        starts = range(0, len(texts), _CHUNK)
        return (list(texts.values[start : start + _CHUNK]) for start in progress(starts, task, len(starts)))

    def _key(self, texts: Texts) -> str:
        return digest(texts.fingerprint, self.definition, self.max_tokens, self.prompt)

    def survey(self, texts: Texts) -> Survey:
        def count() -> Survey:
            longest = 0
            cut = 0
            unknown = 0
            total = 0
            unread = []
            for row, encoding in enumerate(
                chain.from_iterable(map(self._encode, self._chunks(texts, "Measuring texts")))
            ):
                tokens = self._own_tokens(encoding)
                longest = max(longest, len(encoding))
                cut = cut + bool(encoding.overflowing)
                unknown = unknown + sum(is_unknown for is_unknown, _ in tokens)
                total = total + len(tokens)
                unread += [row] if _is_mostly_unknown(tokens) else []
            return Survey(longest, cut, unread, unknown / max(total, 1))

        return Survey(*cached_json(f"tokens/{self._key(texts)}.survey.json", count))

    def cached(self, texts: Texts) -> Array:
        """Tokenise all of a dataset's texts, once for each node, into a memory-mapped array."""
        width = self.survey(texts).longest

        def chunks() -> Iterator[Array]:
            return (self(chunk, width) for chunk in self._chunks(texts, "Tokenising"))

        return cached_rows(f"tokens/{self._key(texts)}.npy", len(texts), chunks)


def _is_mostly_unknown(tokens: list[tuple[bool, int]]) -> bool:
    return 2 * sum(letters for is_unknown, letters in tokens if is_unknown) > sum(letters for _, letters in tokens)


def trimmed(ids: Array) -> Array:
    """Drop the columns that are padding in every row."""
    return ids[:, : max((ids != PADDING).sum(1).max(), 1)]
