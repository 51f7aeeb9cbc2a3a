"""What an intervention policy may know of the samples whose concepts it orders."""

from functools import cached_property

import torch
from torch import Tensor

from cbmcore.base.errors import UserError
from cbmcore.models.protocol import Batch, ConceptModel, Correction
from cbmcore.training.observed import Observed


class PolicyError(UserError):
    """A policy broke the rules of its interface."""


class Situation:
    """N samples in the middle of their corrections. It holds no label, and no true concept that isn't corrected yet.

    Shapes: K concepts in the model's own order, which lie in D columns; C classes.
    """

    def __init__(
        self,
        model: ConceptModel,
        state: Tensor,
        values: Tensor,
        units: Tensor,
        generator: torch.Generator,
        fitted: object = None,
        revealed: tuple[Observed, Tensor] | None = None,
    ) -> None:
        self.model, self.state = model, state
        self.values = values
        """[N, K] what the expert has said so far, and NaN elsewhere. A category is its index."""
        self.units = units
        """[K] concepts with one number here are corrected together."""
        self.generator = generator
        """Seeded by the run, on the CPU."""
        self.fitted = fitted
        """What the policy's `fit` returned."""
        self._revealed = revealed

    def __len__(self) -> int:
        return len(self.state)

    @cached_property
    def probabilities(self) -> Tensor:
        """[N, D] the model's own, before any correction."""
        return torch.cat([self.model.concept_probabilities(own) for own in self.state.split(self.model.rows_at_once)])

    @cached_property
    def confidence(self) -> Tensor:
        """[N, K] the probability of each concept's predicted value."""
        return self.model.columns.confidence(self.probabilities)

    def output(self, trying: Tensor | None = None) -> Tensor:
        """[N, C] from the full head, under the corrections so far.

        Args:
            trying: [N, K] further values to try out, with NaN for the concepts to leave as they are.
        """
        values = self.values if trying is None else torch.where(trying.isnan(), self.values, trying)
        chunks = zip(*(own.split(self.model.rows_at_once) for own in (self.state, values)), strict=True)
        columns = self.model.columns
        return torch.cat([self.model.predict(state, Correction(*columns.encode(own))) for state, own in chunks])

    def output_if(self, concept: int, value: float) -> Tensor:
        """[N, C] the same, if the expert also gave this value for this concept."""
        trying = torch.full_like(self.values, torch.nan)
        trying[:, concept] = value
        return self.output(trying)

    def _secret(self, name: str) -> tuple[Observed, Tensor]:
        if self._revealed is None:
            raise PolicyError(f"it read `seen.{name}`, which only a policy that is registered with oracle=True may")
        return self._revealed

    @property
    def truth(self) -> Batch:
        """For an oracle: the true concepts and the target."""
        return self._secret("truth")[0].truth

    @property
    def answers(self) -> Tensor:
        """For an oracle: [N, K] what the expert would say of each concept, and NaN where they wouldn't know."""
        return self._secret("answers")[1]
