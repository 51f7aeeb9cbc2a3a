"""What an intervention policy may know of the samples whose concepts it orders."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from cbmcore.config.errors import UserError
from cbmcore.models.layers.summed import summing
from cbmcore.models.protocol import Batch, ConceptModel, Correction
from cbmcore.training.observed import Observed

Realign = Callable[[Tensor, Correction], Tensor]
"""From the model's probabilities [N, D] and the corrections so far, better probabilities."""


class PolicyError(UserError):
    """A policy broke the rules of its interface."""


@dataclass(frozen=True, eq=False)
class Situation:
    """N samples in the middle of their corrections. It holds no label, and no true concept that isn't corrected yet.

    Shapes: K concepts in the model's own order, which lie in D columns; C classes.
    """

    model: ConceptModel
    state: Tensor
    values: Tensor
    """[N, K] what the expert has said so far, and NaN elsewhere. A category is its index."""
    units: Tensor
    """[K] concepts with one number here are corrected together."""
    generator: torch.Generator
    """Seeded by the run, on the CPU."""
    _: KW_ONLY
    fitted: object = None
    """What the policy's `fit` returned."""
    costs: Tensor | None = None
    """[K] what it costs to ask for each concept, if `eval.costs` is given."""
    _predicted: Tensor | None = None
    _realign: Realign | None = None
    _revealed: tuple[Observed, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.state)

    @cached_property
    def correction(self) -> Correction:
        """The corrections so far, as the model's methods take them."""
        return Correction(*self.model.columns.encode(self.values))

    @cached_property
    def probabilities(self) -> Tensor:
        """The model's concept probabilities [N, D] before any correction.

        Under `:realign` they follow the corrections.
        """
        predicted = self._predicted
        if predicted is None:
            predicted = torch.cat(
                [self.model.concept_probabilities(s) for s in self.state.split(self.model.rows_at_once)]
            )
        return self._realign(predicted, self.correction) if self._realign else predicted

    @cached_property
    def confidence(self) -> Tensor:
        """[N, K] the probability of each concept's predicted value."""
        return self.model.columns.confidence(self.probabilities)

    @property
    def adds_up(self) -> bool:
        """Whether each answer adds a term to the outputs that no other answer changes."""
        if self._realign:
            return False
        model = summing(self.model)
        return model.summed(self.state[:1], None).is_linear if model else self.model.offers("answer_chances")

    def split(self, size: int) -> list[Self]:
        """Split the samples into chunks of this size."""
        return [self._take(slice(start, start + size)) for start in range(0, len(self), size)]

    def _take(self, rows: Tensor | slice) -> Self:
        predicted = None if self._predicted is None else self._predicted[rows]
        return replace(self, state=self.state[rows], values=self.values[rows], _predicted=predicted, _revealed=None)

    def _with(self, trying: Tensor) -> Self:
        return replace(self, values=torch.where(trying.isnan(), self.values, trying))

    def output(self, trying: Tensor | None = None) -> Tensor:
        """[N, C] from the full head, under the corrections so far.

        Args:
            trying: [N, K] further values to try out, with NaN for the concepts to leave as they are.
        """
        if trying is not None:
            return self._with(trying).output()
        values, mask = self.correction
        if self._realign:
            values = self.probabilities
            mask = mask.any(1, keepdim=True).expand_as(mask)
            if self.model.offers("answer_chances"):  # Such a model is told answers, not probabilities.
                values = self.model.columns.encode(self.model.columns.decode(values))[0]
        chunks = zip(*(tensor.split(self.model.rows_at_once) for tensor in (self.state, values, mask)), strict=True)
        return torch.cat([self.model.predict(state, Correction(*correction)) for state, *correction in chunks])

    def output_if(self, concept: int, value: float) -> Tensor:
        """Return the full head's output [N, C] if the expert also gave this value for this concept."""
        trying = torch.full_like(self.values, torch.nan)
        trying[:, concept] = value
        return self.output(trying)

    def outputs_if_each(self, trying: Tensor, by_unit: bool = False) -> Tensor:
        """[N, K, C] for each concept, the output if it alone also got its value in `trying` [N, K].

        For most models this is far faster than a loop over `output_if`.

        Args:
            trying: A value for each sample and concept, or NaN to leave that concept as it is.
            by_unit: Give one output for each unit, with all of its concepts set.
        """
        units = self.units if by_unit else torch.arange(len(self.units), device=self.units.device)
        count = int(units.max()) + 1
        model = summing(self.model)
        if model and not self._realign:
            now, then = (model.summed(self.state, situation.correction) for situation in (self, self._with(trying)))
            effects = now.effects(then, units[None, self.model.columns.owner], count)
            return now.rest(effects.add_(now.total()[:, None]))
        if self.adds_up:
            chances = self.model.answer_chances(self.state)
            changes = self._with(trying)._answer_terms(chances) - self._answer_terms(chances)
            return self.output()[:, None].repeat(1, count, 1).index_add_(1, units, changes)
        return self._outputs_one_by_one(trying, units, count)

    def _answer_terms(self, chances: Tensor) -> Tensor:
        """[N, K, C] what each answer so far adds to the logits of a model with these `answer_chances`."""
        answers = self.model.answer_indices(self.correction.values)[..., None]
        return chances.take_along_dim(answers, 1).clamp(min=1e-37).log() * ~self.values.isnan()[..., None]

    def _outputs_one_by_one(self, trying: Tensor, units: Tensor, count: int) -> Tensor:
        outputs = self.output()[:, None].repeat(1, count, 1)
        is_new = (~trying.isnan() & (trying != self.values)).float()
        pairs = is_new.new_zeros(len(self), count).index_add_(1, units, is_new).nonzero()
        for chunk in pairs.split(self.model.rows_at_once) if len(pairs) else ():
            sample, unit = chunk.T
            alone = torch.where(units == unit[:, None], trying[sample], torch.nan)
            outputs[sample, unit] = self._take(sample).output(alone)
        return outputs

    def _oracle_view(self, name: str) -> tuple[Observed, Tensor]:
        if self._revealed is None:
            raise PolicyError(f"it read `seen.{name}`, which only a policy that is registered with oracle=True may")
        return self._revealed

    @property
    def truth(self) -> Batch:
        """For an oracle: the true concepts and the target."""
        return self._oracle_view("truth")[0].truth

    @property
    def answers(self) -> Tensor:
        """For an oracle: [N, K] what the expert would say of each concept, and NaN where they wouldn't know."""
        return self._oracle_view("answers")[1]
