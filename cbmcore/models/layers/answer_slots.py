"""How the possible answers to K concepts lie in S slots: one slot for each value of each concept."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn


class AnswerSlots(nn.Module):
    """Converts between each concept's value [N, K] and the slots [N, S]. A binary concept's slots are no and yes."""

    owner: Tensor
    """[S] the concept of each slot."""
    value: Tensor
    """[S] the value that it stands for."""
    first: Tensor
    """[K] each concept's first slot."""
    _by_size: Tensor
    _place_of_slots: Tensor
    _place_of_concepts: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = list(sizes)
        self.offsets = [0, *accumulate(sizes)]
        self.count = self.offsets[-1]
        first = torch.tensor(self.offsets[:-1])
        owner = torch.tensor([concept for concept, size in enumerate(sizes) for _ in range(size)])
        self.register_buffer("owner", owner, persistent=False)
        self.register_buffer("value", torch.arange(self.count) - first[owner], persistent=False)
        self.register_buffer("first", first, persistent=False)
        self._blocks = sorted(Counter(sizes).items())
        self._is_sorted = self.sizes == sorted(sizes)
        size_of_concepts = torch.tensor(self.sizes)
        by_size = size_of_concepts[owner].argsort(stable=True)
        self.register_buffer("_by_size", by_size, persistent=False)
        self.register_buffer("_place_of_slots", by_size.argsort(), persistent=False)
        self.register_buffer("_place_of_concepts", size_of_concepts.argsort(stable=True).argsort(), persistent=False)

    def told(self, values: Tensor) -> Tensor:
        """Turn values [N, K] into one-hot slots [N, S], which are all 0 for NaN.

        A fraction is shared between its neighbours, so 0.8 for a binary concept is 0.2 of no and 0.8 of yes.
        """
        return (1 - (values[:, self.owner] - self.value).abs()).nan_to_num().clamp(min=0)

    def totals(self, by_slot: Tensor) -> Tensor:
        """Add up each concept's slots: [N, S, ...] to [N, K, ...]."""
        shape = (len(by_slot), len(self.sizes), *by_slot.shape[2:])
        return by_slot.new_zeros(shape).index_add(1, self.owner, by_slot)

    def normalised(self, weights: Tensor) -> Tensor:
        """Scale positive weights [N, S, ...] so that each concept's add up to 1."""
        return weights / self.totals(weights)[:, self.owner]

    def blocks(self, by_slot: Tensor) -> list[Tensor]:
        """Split [N, S, ...] into one block [N, concepts, V, ...] for each number of values V, so nothing is padded."""
        ordered = by_slot if self._is_sorted else by_slot[:, self._by_size]
        pieces = ordered.split([size * concepts for size, concepts in self._blocks], 1)
        return [piece.unflatten(1, (-1, size)) for piece, (size, _) in zip(pieces, self._blocks, strict=True)]

    def by_concept(self, blocks: list[Tensor]) -> Tensor:
        """Join one result [N, concepts, ...] for each block into [N, K, ...]."""
        joined = blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)
        return joined if self._is_sorted else joined[:, self._place_of_concepts]

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Normalise logits [N, S, ...] within each concept."""
        joined = torch.cat([block.log_softmax(2).flatten(1, 2) for block in self.blocks(logits)], 1)
        return joined if self._is_sorted else joined[:, self._place_of_slots]
