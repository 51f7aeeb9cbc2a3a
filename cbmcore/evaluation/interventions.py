"""Correction curves: the task's score after an expert has corrected k concepts or groups, for every k."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cbmcore.base.progress import PULSE
from cbmcore.data.dataset import group_ids
from cbmcore.evaluation.policy import Policy
from cbmcore.evaluation.situation import PolicyError, Situation
from cbmcore.models.protocol import Correction
from cbmcore.training.observed import Observed

_NEVER = 2**30


@dataclass(frozen=True)
class Curve:
    """Per sample and k, [N, k + 1]."""

    score: Tensor
    """1 for a right class and 0 for a wrong one. For a continuous target, 1 − squared error / variance."""
    bits: Tensor
    """−log₂ of the true class's probability."""


def curves(
    seen: Observed, policy: Policy, repeats: int, matched: bool = False, fitted: object = None
) -> Iterator[Curve]:
    """One curve, or `repeats` of them if the policy or the expert is random."""
    units = (
        torch.from_numpy(group_ids(seen.model.problem.concepts)) if policy.by_group else torch.arange(len(seen.order))
    )
    simulation = _Simulation(seen, policy, units.to(seen.state.device), fitted)
    for _ in range(repeats if policy.is_random else 1):
        with torch.no_grad():
            result = simulation.in_one_order(matched) if policy.rule.once else simulation.step_by_step()
        yield Curve(result[..., 0], result[..., 1])


class _Simulation:
    """Both ways give [N, units + 1, 2]: each sample's score and bits after each number of corrections."""

    def __init__(self, seen: Observed, policy: Policy, units: Tensor, fitted: object) -> None:
        self._seen, self._policy, self._units, self._fitted = seen, policy, units, fitted
        self._count = int(units.max()) + 1
        self._generator = torch.Generator().manual_seed(seen.seed)

    def _situation(self, seen: Observed, answers: Tensor, corrected: Tensor) -> Situation:
        values = torch.where(corrected, answers, torch.nan)
        revealed = (seen, answers) if self._policy.is_oracle else None
        return Situation(seen.model, seen.state, values, self._units, self._generator, self._fitted, revealed)

    def _scores(self, situation: Situation, corrected: Tensor) -> Tensor:
        """[N, units]"""
        try:
            scores = _checked(self._policy.rule.choose(situation, corrected.clone()), corrected)
        except PolicyError as error:
            raise PolicyError(f"The policy '{self._policy.name}' can't be used: {error}.") from None
        return scores.new_zeros(len(scores), self._count).index_add_(1, self._units, scores) / self._units.bincount()

    def in_one_order(self, matched: bool) -> Tensor:
        seen, model, count = self._seen, self._seen.model, self._count
        answers = _expert(seen, self._policy, self._generator)
        nothing = torch.zeros_like(answers, dtype=torch.bool)
        scores = self._scores(self._situation(seen, answers, nothing), nothing)
        turn = torch.where(scores == -torch.inf, _NEVER, (-scores).argsort(dim=1, stable=True).argsort(dim=1))

        def along(state: Tensor, values: Tensor, turn: Tensor, target: Tensor) -> Tensor:
            if matched:
                outputs = (
                    model.predict(state, Correction(values, turn < k), model.head_for(k)) for k in range(count + 1)
                )
            else:
                outputs = (output for output in model.predict_along(state, values, turn, count))
            return torch.stack([_judge(seen, output, target) for output in outputs], 1)

        values, known = model.columns.encode(answers)
        turn_of_column = torch.where(known, turn[:, self._units[model.columns.owner]], _NEVER)
        return seen.map(along, values, turn_of_column, seen.truth.target)

    def step_by_step(self) -> Tensor:
        seen = self._seen
        answers = _expert(seen, self._policy, self._generator)
        result = _judge(seen, seen.output(), seen.truth.target)[:, None].repeat(1, self._count + 1, 1)
        used = torch.zeros(len(seen), self._count, dtype=torch.bool, device=answers.device)
        rows = torch.arange(len(seen), device=answers.device)
        for k in range(1, self._count + 1):
            PULSE.beat()
            corrected = used[rows][:, self._units]
            scores = self._scores(self._situation(seen.take(rows), answers[rows], corrected), corrected)
            best, unit = scores.masked_fill(used[rows], -torch.inf).max(1)
            rows, unit = rows[best > -torch.inf], unit[best > -torch.inf]
            if not len(rows):
                break
            used[rows, unit] = True
            output = self._situation(seen.take(rows), answers[rows], used[rows][:, self._units]).output()
            result[rows, k:] = _judge(seen, output, seen.truth.target[rows])[:, None]
        return result


def _checked(scores: object, corrected: Tensor) -> Tensor:
    """In float64. What a policy says of a corrected concept doesn't count."""
    if not isinstance(scores, Tensor | np.ndarray) or scores.shape != corrected.shape:
        found = f"shape {list(scores.shape)}" if isinstance(scores, Tensor | np.ndarray) else type(scores).__name__
        raise PolicyError(
            f"it returned {found}, and must return {list(corrected.shape)}: a score for each sample and concept. "
            "`seen.probabilities` has a column for each category, and `seen.confidence` one for each concept"
        )
    checked = torch.as_tensor(scores).to(corrected.device, torch.float64).masked_fill(corrected, 0)
    if checked.isnan().any():
        raise PolicyError("it returned NaN for a concept that is left. `seen.values` is NaN there, and so is 0 / 0")
    return checked.clamp(max=1e300)


def _judge(seen: Observed, output: Tensor, target: Tensor) -> Tensor:
    """[B, 2] the score and the bits."""
    if not seen.model.is_classifier:
        score = 1 - (output[:, 0] - target).square() / seen.truth.target.var(correction=0)
        return torch.stack([score, torch.full_like(score, math.nan)], 1)
    nats = -output.log_softmax(1).gather(1, target[:, None])[:, 0]
    return torch.stack([(output.argmax(1) == target).float(), nats / math.log(2)], 1)


def _expert(seen: Observed, policy: Policy, generator: torch.Generator) -> Tensor:
    """[N, K] what the expert says, or NaN. A mistake is another category, or another sample's number."""
    columns, device = seen.model.columns, seen.state.device
    labels = seen.dataset.second_labels if policy.second else seen.dataset.concept_values
    assert labels is not None
    values = torch.from_numpy(labels[seen.rows][:, seen.order].astype(np.float32)).to(device)
    if not policy.error:
        return values
    slips, picks = torch.rand(2, *values.shape, generator=generator).to(device)
    sizes = torch.tensor([max(concept.width, 2) for concept in columns.concepts], device=device)
    other = (values + 1 + (picks * (sizes - 1)).floor()) % sizes
    shuffled = columns.decode(seen.truth.concepts)[torch.randperm(len(values), generator=generator)]
    wrong = torch.where(columns.continuous[columns.offsets[:-1]], shuffled, other)
    return torch.where((slips < policy.error) & ~values.isnan(), wrong, values)


def geometric_levels(concepts: int) -> tuple[int, ...]:
    """K, K/2, K/4 ..., rounded up, down to 4 but over at least three levels. Theorem 1 needs a constant ratio."""
    halvings = max(2, int(math.log2(concepts / 4)))
    return tuple(sorted({math.ceil(concepts / 2**i) for i in range(halvings + 1)}))


def shift_penalty(seen: Observed) -> Tensor:
    """[K + 1] an estimate of Theorem 2's ε = KL(corrected ‖ predicted) in nats, after each k.

    It adds up one term a column, with predicted probabilities in ten bins: a corrected value falls in the first or
    last. That ignores dependence between concepts and depends on the bin width, so it is a rough guide. It is NaN
    from the first continuous concept on.
    """
    truth, known, _ = seen.truth
    count, columns = known.sum(0).clamp(min=1), seen.model.columns
    given = torch.stack([((1 - truth) * known).sum(0), (truth * known).sum(0)]) / count
    extreme = torch.stack([(seen.probabilities <= 0.1) & known, (seen.probabilities >= 0.9) & known]).sum(1)
    terms = torch.xlogy(given, given * (count + 1) / (extreme + 0.5)).sum(0).clamp(min=0)
    totals = torch.where(columns.continuous, math.nan, terms).cumsum(0)
    return torch.nn.functional.pad(totals, (1, 0))[columns.offsets]
