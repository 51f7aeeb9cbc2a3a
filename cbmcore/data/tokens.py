"""From texts to the token ids that an encoder reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cbmcore.base.arrays import Array
from cbmcore.base.cache import cached_json, cached_rows, digest
from cbmcore.base.progress import progress
from cbmcore.data.inputs import Texts

PADDING = -1
_CHUNK = 2048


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

    def lengths(self, texts: Texts) -> tuple[int, int]:
        """The most tokens that a text keeps, and how many texts are cut."""

        def count() -> tuple[int, int]:
            longest = cut = 0
            for chunk in self._chunks(texts, "Measuring texts"):
                for encoding in self._encode(chunk):
                    longest, cut = max(longest, len(encoding)), cut + bool(encoding.overflowing)
            return longest, cut

        longest, cut = cached_json(f"tokens/{self._key(texts)}.json", count)
        return longest, cut

    def cached(self, texts: Texts) -> Array:
        """The same as a call, once for each node and memory-mapped."""
        width, _ = self.lengths(texts)

        def chunks() -> Iterator[Array]:
            return (self(chunk, width) for chunk in self._chunks(texts, "Tokenising"))

        return cached_rows(f"tokens/{self._key(texts)}.npy", len(texts), chunks)


def trimmed(ids: Array) -> Array:
    """Without the columns that are padding in every row."""
    return ids[:, : max((ids != PADDING).sum(1).max(), 1)]
