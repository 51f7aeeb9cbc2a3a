"""What the expert of a correction curve says: the labels, the labels with errors, or answers like real people's."""

import numpy as np
import torch
from torch import Tensor

from cbmcore.data.ratings import without_hedges
from cbmcore.runtime.arrays import Array
from cbmcore.store.specs import Policy
from cbmcore.training.observed import Observed


def expert_answers(seen: Observed, policy: Policy, generator: torch.Generator) -> Tensor:
    """Return [N, K] what the policy's expert says of each concept, or NaN where they can't tell."""
    if policy.second:
        return one_persons_answers(seen, generator, may_hedge=policy.weighs_answers)
    if policy.rates:
        return answers_at_the_rates(seen, generator)
    labels = in_the_models_order(seen, seen.dataset.concept_values[seen.rows])
    return _with_errors(seen, labels, policy.error, generator) if policy.error else labels


def in_the_models_order(seen: Observed, values: Array) -> Tensor:
    """Take values [..., K] of the dataset's concepts to the model's own concepts and device."""
    return torch.from_numpy(values[..., seen.order].astype(np.float32)).to(seen.state.device)


def has_recorded_answers(seen: Observed) -> Tensor:
    """[N] whether anyone has answered any question on each sample."""
    recorded = seen.dataset.recorded_answers
    assert recorded is not None
    return torch.from_numpy(~np.isnan(recorded[seen.rows]).all((1, 2))).to(seen.state.device)


def one_persons_answers(seen: Observed, generator: torch.Generator, may_hedge: bool = True) -> Tensor:
    """For each sample, draw one of the people who answered on it, and return their answers."""
    assert seen.dataset.recorded_answers is not None
    recorded = seen.dataset.recorded_answers[seen.rows]
    if not may_hedge:
        recorded = without_hedges(recorded, [concept.kind == "binary" for concept in seen.dataset.concepts])
    draws = torch.rand(recorded.shape[:2], generator=generator).numpy()
    person = np.where(np.isnan(recorded).all(2), -1, draws).argmax(1)
    return in_the_models_order(seen, recorded[np.arange(len(recorded)), person])


def answers_at_the_rates(seen: Observed, generator: torch.Generator) -> Tensor:
    """Draw each answer at its class's rate. Models with one seed get the same answers, whatever their order."""
    assert seen.dataset.answer_rates is not None
    rates = seen.dataset.answer_rates[seen.dataset.labels[seen.rows]]
    draws = torch.rand(rates.shape, generator=generator).numpy()
    return in_the_models_order(seen, np.where(np.isnan(rates), np.nan, draws < rates))


def _with_errors(seen: Observed, labels: Tensor, error: float, generator: torch.Generator) -> Tensor:
    """Make each answer wrong with some chance. A wrong answer is another category, or another sample's number."""
    columns = seen.model.columns
    slips, picks = torch.rand(2, *labels.shape, generator=generator).to(labels.device)
    sizes = torch.tensor([max(concept.width, 2) for concept in columns.concepts], device=labels.device)
    other = (labels + 1 + (picks * (sizes - 1)).floor()) % sizes
    shuffled = columns.decode(seen.truth.concepts)[torch.randperm(len(labels), generator=generator)]
    wrong = torch.where(columns.continuous[columns.offsets[:-1]], shuffled, other)
    return torch.where((slips < error) & ~labels.isnan(), wrong, labels)
