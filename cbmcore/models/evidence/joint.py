"""The evidence model's joint distribution over concepts and class, and the sum over its unanswered concepts."""

from typing import NamedTuple

import torch
from torch import Tensor

TINY = 1e-30
_MOST_JOINT_VALUES = 16


class Factors(NamedTuple):
    """The joint distribution of B samples."""

    evidence: Tensor
    """[B, S] ln a."""
    table: Tensor
    """[S, C] ln T."""
    open_terms: Tensor
    """[B, K, C] ln Σ_v a(v) T(v | y): what each concept adds to the logits while it is open."""
    shut_logits: Tensor
    """[B, C] ln p(y | x) without the side channel, up to a constant."""
    side: Tensor
    """[B, C] s."""


def sum_of_open_terms(evidence: Tensor, table: Tensor) -> Tensor:
    """Return Σ_j ln Σ_v a_j(v) T_j(v | y) as [B, C], from a [K, B, V] and T [K, V, C].

    Two concepts are one concept with V² values. Merging small ones that way leaves far fewer logarithms to take.
    """
    concepts, _, size = evidence.shape
    if concepts < 2 or size**2 > _MOST_JOINT_VALUES:
        return torch.bmm(evidence, table + TINY).log().sum(0)
    first_a, second_a, odd_a = evidence.split([concepts // 2, concepts // 2, concepts % 2])
    first_t, second_t, odd_t = table.split([concepts // 2, concepts // 2, concepts % 2])
    joint_evidence = (first_a[..., :, None] * second_a[..., None, :]).flatten(2)
    joint_table = (first_t[:, :, None] * second_t[:, None, :]).flatten(1, 2)
    total = sum_of_open_terms(joint_evidence, joint_table)
    return total + sum_of_open_terms(odd_a, odd_t) if concepts % 2 else total
