"""Correction curves: the task's score after an expert has corrected k concepts or groups, for every k."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cbmcore.data.dataset import group_ids
from cbmcore.evaluation.curves.realignment import Rollouts
from cbmcore.evaluation.curves.running_sum import matched_outputs, outputs_along
from cbmcore.evaluation.experts.interview import AnswerWeighing
from cbmcore.evaluation.experts.simulated import expert_answers
from cbmcore.evaluation.experts.trust import answered_samples
from cbmcore.evaluation.policies.judging import judge
from cbmcore.evaluation.policies.policy import Choose, definition_of
from cbmcore.evaluation.policies.situation import PolicyError, Realign, Situation
from cbmcore.models.layers.summed import summing
from cbmcore.models.protocol import Correction
from cbmcore.runtime.progress import PULSE
from cbmcore.store.specs import Policy
from cbmcore.training.decision_rule import margins
from cbmcore.training.observed import Observed

_NEVER = 2**30
_NUMBERS_REMEMBERED = 2**21


@dataclass(frozen=True)
class Curve:
    """A correction curve for each sample. Every tensor is [N, number of corrections + 1]."""

    score: Tensor
    """1 for a right class and 0 for a wrong one. For a continuous target, 1 − squared error / variance."""
    bits: Tensor
    """−log₂ of the true class's probability."""
    cost: Tensor
    """Of the corrections so far. It is 0 where concepts have no costs."""

    @property
    def areas(self) -> Tensor:
        """[N] the mean of each sample's score along the curve."""
        return torch.trapezoid(self.score, dim=1) / (self.score.shape[1] - 1)


@dataclass(frozen=True)
class PolicyTuning:
    """What a policy is given beside the samples: its fit to validation, the concepts' costs, and any realigner."""

    fitted: object = None
    costs: Tensor | None = None
    realign: Realign | None = None


class Simulation:
    """An expert who corrects some samples by one policy.

    A unit is what one correction sets: a concept, or a group. Its turn is how many corrections come before it.
    """

    def __init__(self, seen: Observed, policy: Policy, tuning: PolicyTuning) -> None:
        self._seen = seen
        self._policy = policy
        self._tuning = tuning
        groups = torch.from_numpy(group_ids(seen.model.problem.concepts))
        self._units = (groups if policy.by_group else torch.arange(len(groups))).to(seen.state.device)
        self._sizes = self._units.bincount()
        self.count = len(self._sizes)
        self._generator = torch.Generator().manual_seed(seen.seed)
        self._variance = None if seen.model.is_classifier else seen.truth.target.var(correction=0)

    @torch.no_grad()
    def curve(self, matched: bool = False) -> Curve:
        answers = expert_answers(self._seen, self._policy, self._generator)
        if self._policy.weighs_answers:
            turn, result = self._interviewed(answers)
        else:
            turn = self._turns(answers)
            result = self._realigned(answers, turn) if self._tuning.realign else self._along(answers, turn, matched)
        if self._seen.rule_of:
            result = self._by_the_rule(result, self._corrected_shares(answers, turn, matched), matched)
        return Curve(result[..., 0], result[..., 1], self._cost(turn))

    def _corrected_shares(self, answers: Tensor, turn: Tensor, matched: bool = False) -> Tensor:
        """Return [N, units + 1] the share of the head's concepts that each number of corrections has set."""
        counts = torch.zeros(len(turn), self.count + 2, dtype=torch.double, device=turn.device)
        if not self._policy.weighs_answers:
            counts.scatter_add_(1, turn[:, self._units].clamp(max=self.count) + 1, (~answers.isnan()).double())
        return (counts.cumsum(1)[:, :-1] / counts.new_tensor(self._heads(matched))).clamp(max=1)

    def _heads(self, matched: bool) -> list[int]:
        model = self._seen.model
        return [model.head_for(k) if matched else model.levels[-1] for k in range(self.count + 1)]

    def _by_the_rule(self, outputs: Tensor, shares: Tensor, matched: bool) -> Tensor:
        """From the logits of two classes [N, units + 1, 2] to the score and the bits that the decision rule gives."""
        target = self._seen.truth.target
        results = []
        for output, share, head in zip(outputs.unbind(1), shares.unbind(1), self._heads(matched), strict=True):
            rule = self._seen.rule(head)
            assert rule is not None
            log_odds = rule.log_odds(margins(output, rule.positive), share)
            bits = -F.logsigmoid(torch.where(target == rule.positive, log_odds, -log_odds)) / math.log(2)
            results.append(torch.stack([rule.decisive(output, share).argmax(1) == target, bits], 1))
        return torch.stack(results, 1).float()

    def _interviewed(self, answers: Tensor) -> tuple[Tensor, Tensor]:
        """Return each unit's turn [N, units], and the score and bits [N, units + 1, 2] as the answers are weighed."""
        weighing = self._tuning.fitted
        assert isinstance(weighing, AnswerWeighing)
        temperature = 1 if self._seen.rule_of else weighing.calibration.temperature
        fixed_turns = self._turns(answers).split(weighing.rows_at_once) if definition_of(self._policy).once else None
        turns = []
        results = []
        for chunk, (some, interview) in enumerate(answered_samples(self._seen, answers).interviews(weighing)):
            if fixed_turns:
                questions = interview.ask_in_order(some.answers, self._units, fixed_turns[chunk].argsort(1))
            else:
                questions = interview.ask(some.answers, self._units, self._tuning.costs)
            order = []
            judged = [self._judged(some.output[:, None] / temperature, some.classes)]
            for unit, heard in questions:
                order.append(unit)
                judged.append(self._judged(interview.output(heard)[:, None] / temperature, some.classes))
            turns.append(torch.stack(order, 1).argsort(1))
            results.append(torch.cat(judged, 1))
        return torch.cat(turns), torch.cat(results)

    @torch.no_grad()
    def verdicts(self) -> tuple[Tensor, Tensor]:
        """After each number of corrections, the answered class's probability and whether it is right, [k + 1, N]."""
        seen = self._seen
        answers = expert_answers(self._seen, self._policy, self._generator)
        values, known = seen.model.columns.encode(answers)

        def along(state: Tensor, values: Tensor, turn: Tensor, shares: Tensor) -> Tensor:
            steps = zip(seen.model.predict_along(state, values, turn, self.count), shares.unbind(1), strict=True)
            return torch.stack([torch.stack(seen.verdict(output, share=share), 1) for output, share in steps], 1)

        turn = self._turns(answers)
        shares = self._corrected_shares(answers, turn)
        turn = torch.where(known, self._by_column(turn), _NEVER)
        confidence, predicted = seen.map(along, values, turn, shares).permute(2, 1, 0)
        return confidence.cpu(), (predicted == seen.truth.target).cpu()

    @torch.no_grad()
    def rollouts(self) -> Rollouts:
        seen = self._seen
        turn = self._turns(expert_answers(seen, self._policy, self._generator))
        return Rollouts(seen.probabilities, seen.truth.concepts, seen.truth.known, self._by_column(turn))

    def _by_column(self, turn: Tensor) -> Tensor:
        return turn[:, self._units[self._seen.model.columns.owner]]

    def _situation(self, rows: Tensor | slice, answers: Tensor, corrected: Tensor) -> Situation:
        seen = self._seen
        tuning = self._tuning
        some = seen if isinstance(rows, slice) else seen.take(rows)
        return Situation(
            seen.model,
            some.state,
            torch.where(corrected, answers[rows], torch.nan),
            self._units,
            self._generator,
            fitted=tuning.fitted,
            costs=tuning.costs,
            _predicted=None if seen.model.no_concepts else seen.probabilities[rows],
            _realign=tuning.realign,
            _revealed=(some, answers[rows]) if self._policy.is_oracle else None,
        )

    def _scores(self, choose: Choose, rows: Tensor | slice, answers: Tensor, corrected: Tensor) -> Tensor:
        """Ask the policy for its scores [n, units]."""
        try:
            scores = _checked(choose(self._situation(rows, answers, corrected), corrected.clone()), corrected)
        except PolicyError as error:
            raise PolicyError(f"The policy '{self._policy.name}' can't be used: {error}.") from None
        if not self._policy.by_group:
            return scores
        return scores.new_zeros(len(scores), self.count).index_add_(1, self._units, scores) / self._sizes

    def _turns(self, answers: Tensor) -> Tensor:
        """Return each unit's turn [N, units], which is the number of corrections that come before it."""
        turn = torch.full((len(answers), self.count), _NEVER, device=answers.device)
        definition = definition_of(self._policy)
        nothing = torch.zeros_like(answers, dtype=torch.bool)
        if definition.once and not self._tuning.realign:
            scores = self._scores(definition.choose, slice(None), answers, nothing)
            places = torch.arange(self.count, device=answers.device).expand_as(turn)
            turn.scatter_(1, scores.argsort(dim=1, descending=True, stable=True), places)
            return turn.masked_fill_(scores == -torch.inf, _NEVER)
        everyone = torch.arange(len(answers), device=answers.device)
        model = self._seen.model  # For each sample, `begin` keeps a few numbers for each column and class.
        remembered = max(_NUMBERS_REMEMBERED // (model.columns.width * model.outputs), 1)
        for rows in everyone.split(remembered if definition.begin else len(everyone)):
            choose = (
                definition.begin(self._situation(rows, answers, nothing[rows]))
                if definition.begin
                else definition.choose
            )
            self._ask(choose, rows, answers, turn)
        return turn

    def _ask(self, choose: Choose, rows: Tensor, answers: Tensor, turn: Tensor) -> None:
        """Fill in these rows' turns, one correction after another."""
        for k in range(self.count):
            PULSE.beat()
            used = turn[rows] < k
            best, unit = self._scores(choose, rows, answers, used[:, self._units]).masked_fill(used, -torch.inf).max(1)
            rows = rows[best > -torch.inf]
            unit = unit[best > -torch.inf]
            if not len(rows):
                break
            turn[rows, unit] = k

    def _along(self, answers: Tensor, turn: Tensor, matched: bool) -> Tensor:
        """[N, units + 1, 2] each sample's score and bits after each number of corrections."""
        seen = self._seen
        model = self._seen.model
        values, known = model.columns.encode(answers)
        turn = torch.where(known, self._by_column(turn), _NEVER)
        summed = summing(model)
        if matched and summed:
            chunks = matched_outputs(summed, seen.state, Correction(values, known), model.columns.owner)
            return self._judged_in_turn(chunks, seen.truth.target)
        if matched:
            return seen.map(self._through_matched_heads, values, turn, seen.truth.target)
        result = self._judged(seen.output()[:, None], seen.truth.target).repeat(1, self.count + 1, 1)
        steps = int(turn.masked_fill(turn == _NEVER, -1).max()) + 1  # An oracle stops early, and skips most samples.
        rows = (turn < _NEVER).any(1)
        if steps:
            judged = self._through_full_head(seen.state[rows], values[rows], turn[rows], seen.truth.target[rows], steps)
            result[rows, 1:] = judged[:, torch.arange(1, self.count + 1, device=turn.device).clamp(max=steps)]
        return result

    def _judged(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Score outputs against the target. Two classes keep their logits, since the decision rule is applied later."""
        PULSE.beat()
        return outputs if self._seen.rule_of else judge(outputs, target, self._variance)

    def _through_full_head(self, state: Tensor, values: Tensor, turn: Tensor, target: Tensor, steps: int) -> Tensor:
        model = self._seen.model
        summed = summing(model)
        if summed:
            chunks = outputs_along(summed, state, values, turn, steps)
        else:
            pieces = zip(*(tensor.split(model.rows_at_once) for tensor in (state, values, turn)), strict=True)
            chunks = (torch.stack(list(model.predict_along(s, v, t, steps)), 1) for s, v, t in pieces)
        return self._judged_in_turn(chunks, target)

    def _judged_in_turn(self, chunks: Iterable[Tensor], target: Tensor) -> Tensor:
        results = []
        start = 0
        for outputs in chunks:
            results.append(self._judged(outputs, target[start : start + len(outputs)]))
            start += len(outputs)
        return torch.cat(results)

    def _through_matched_heads(self, state: Tensor, values: Tensor, turn: Tensor, target: Tensor) -> Tensor:
        model = self._seen.model
        outputs = (model.predict(state, Correction(values, turn < k), model.head_for(k)) for k in range(self.count + 1))
        return torch.cat([self._judged(output[:, None], target) for output in outputs], 1)

    def _realigned(self, answers: Tensor, turn: Tensor) -> Tensor:
        situations = (self._situation(slice(None), answers, turn[:, self._units] < k) for k in range(self.count + 1))
        return torch.cat(
            [self._judged(situation.output()[:, None], self._seen.truth.target) for situation in situations], 1
        )

    def _cost(self, turn: Tensor) -> Tensor:
        paid = torch.zeros(len(turn), self.count + 2, device=turn.device)
        if self._tuning.costs is None:
            return paid[:, :-1]
        of_units = self._units.bincount(self._tuning.costs).float().expand_as(turn)
        return paid.scatter_add_(1, turn.clamp(max=self.count) + 1, of_units).cumsum(1)[:, :-1]


def _checked(scores: object, corrected: Tensor) -> Tensor:
    """Check a policy's scores and return them in float64, with 0 for concepts that are corrected already."""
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


def geometric_levels(concepts: int) -> tuple[int, ...]:
    """Return K, K/2, K/4 ..., rounded up, down to 4 but over at least three levels.

    Theorem 1 needs a constant ratio.
    """
    halvings = max(2, int(math.log2(concepts / 4)))
    return tuple(sorted({math.ceil(concepts / 2**i) for i in range(halvings + 1)}))


def shift_penalty(seen: Observed) -> Tensor:
    """[K + 1] an estimate of Theorem 2's ε = KL(corrected ‖ predicted) in nats, after each k.

    It adds up one term a column, with predicted probabilities in ten bins: a corrected value falls in the first or
    last. That ignores dependence between concepts and depends on the bin width, so it is a rough guide. It is NaN
    from the first continuous concept on.
    """
    truth, known, _ = seen.truth
    count = known.sum(0).clamp(min=1)
    columns = seen.model.columns
    given = torch.stack([((1 - truth) * known).sum(0), (truth * known).sum(0)]) / count
    extreme = torch.stack([(seen.probabilities <= 0.1) & known, (seen.probabilities >= 0.9) & known]).sum(1)
    terms = torch.xlogy(given, given * (count + 1) / (extreme + 0.5)).sum(0).clamp(min=0)
    totals = torch.where(columns.continuous, math.nan, terms).cumsum(0)
    return F.pad(totals, (1, 0))[columns.offsets]
