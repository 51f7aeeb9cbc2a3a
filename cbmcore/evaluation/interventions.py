"""Correction curves: the task's score after an expert has corrected k concepts or groups, for every k."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cbmcore.data.dataset import group_ids
from cbmcore.evaluation.policy import Policy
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


def curves(seen: Observed, policy: Policy, repeats: int, matched: bool = False) -> Iterator[Curve]:
    """One curve, or `repeats` of them if the policy or the expert is random."""
    model, (truth, known, target) = seen.model, seen.truth
    units = torch.from_numpy(group_ids(model.problem.concepts)) if policy.by_group else torch.arange(len(seen.order))
    units, count = units.to(truth.device), int(units.max()) + 1
    unit_of_column = units[model.columns.owner]
    generator = torch.Generator().manual_seed(seen.seed)

    def judged(outputs: Iterator[Tensor], target: Tensor) -> Tensor:
        return torch.stack([_judge(seen, output, target) for output in outputs], 1)

    def along(state: Tensor, values: Tensor, turn: Tensor, target: Tensor) -> Tensor:
        if not matched:
            return judged(model.predict_along(state, values, turn, count), target)
        outputs = (model.predict(state, Correction(values, turn < k), model.head_for(k)) for k in range(count + 1))
        return judged(outputs, target)

    for _ in range(repeats if policy.is_random else 1):
        values = _expert(seen, policy.error, generator)
        if policy.name == "oracle":
            result = seen.map(lambda *chunk: _oracle(seen, unit_of_column, count, *chunk), values, known, target)
        else:
            turn = _priority(seen, policy.name, units, count, generator).argsort(dim=1, stable=True).argsort(dim=1)
            result = seen.map(along, values, torch.where(known, turn[:, unit_of_column], _NEVER), target)
        yield Curve(result[..., 0], result[..., 1])


def _judge(seen: Observed, output: Tensor, target: Tensor) -> Tensor:
    """[B, 2] the score and the bits."""
    if not seen.model.is_classifier:
        score = 1 - (output[:, 0] - target).square() / seen.truth.target.var(correction=0)
        return torch.stack([score, torch.full_like(score, math.nan)], 1)
    nats = -output.log_softmax(1).gather(1, target[:, None])[:, 0]
    return torch.stack([(output.argmax(1) == target).float(), nats / math.log(2)], 1)


def _priority(seen: Observed, name: str, units: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """[N, units]; the lowest is corrected first."""
    if name == "prefix":
        return torch.arange(count, device=units.device).expand(len(seen), -1)
    if name == "random":
        return torch.rand(len(seen), count, generator=generator).to(units.device)
    confidence = seen.model.columns.confidence(seen.probabilities)
    return confidence.new_zeros(len(seen), count).index_add_(1, units, confidence) / units.bincount()


def _expert(seen: Observed, error: float, generator: torch.Generator) -> Tensor:
    """The columns that the expert gives. A mistake is another category, or another sample's number."""
    columns, truth = seen.model.columns, seen.truth.concepts
    if not error:
        return truth
    values = columns.decode(truth)
    slips, picks = torch.rand(2, *values.shape, generator=generator).to(truth.device)
    sizes = torch.tensor([max(concept.width, 2) for concept in columns.concepts], device=truth.device)
    other = (values + 1 + (picks * (sizes - 1)).floor()) % sizes
    shuffled = values[torch.randperm(len(values), generator=generator)]
    wrong = torch.where(columns.continuous[columns.offsets[:-1]], shuffled, other)
    return columns.encode(torch.where(slips < error, wrong, values))[0]


def _oracle(
    seen: Observed,
    unit_of_column: Tensor,
    count: int,
    state: Tensor,
    values: Tensor,
    known: Tensor,
    target: Tensor,
) -> Tensor:
    """Knowing the label, correct whichever unit helps most, and stop once the class is right."""
    model = seen.model
    result = _judge(seen, model.predict(state), target)[:, None].repeat(1, count + 1, 1)
    used = torch.zeros(len(state), count, dtype=torch.bool, device=state.device)
    for k in range(1, count + 1):
        rows = (result[:, k - 1, 0] < 1).nonzero()[:, 0]
        if not len(rows):
            break
        options = (~used[rows]).nonzero()[:, 1].view(len(rows), -1)
        samples = rows[:, None].expand_as(options).flatten()
        judged = []
        for sample, option in zip(*(v.split(model.rows_at_once) for v in (samples, options.flatten())), strict=True):
            mask = known[sample] & (used[sample][:, unit_of_column] | (unit_of_column == option[:, None]))
            judged.append(_judge(seen, model.predict(state[sample], Correction(values[sample], mask)), target[sample]))
        outcomes = torch.cat(judged).view(*options.shape, 2)
        merit = outcomes[..., 0] * 1e3 - outcomes[..., 1].nan_to_num().clamp(max=500)
        best = merit.argmax(1, keepdim=True)
        used[rows, options.gather(1, best)[:, 0]] = True
        result[rows, k:] = outcomes.take_along_dim(best[..., None], 1)
    return result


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
