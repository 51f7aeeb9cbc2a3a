"""The control: a linear probe on the features, with no concept predictor."""

from typing import ClassVar

from torch import Tensor, nn

from cbmcore.config.about import BRANSON, About
from cbmcore.config.ranges import Uniform
from cbmcore.models.protocol import Batch, ConceptModel, Correction, ModelConfig, Problem, Step, register_model


@register_model("probe")
class Probe(ConceptModel):
    """One linear layer from the features to the classes. Its state is its logits."""

    about = About(
        """A linear probe with no concept predictor. It takes answers only through the policies `interview` and
        `counted`, which calibrate it on validation. It is the control for any claim about corrections: what it gains
        comes from the answers and the rule for asking, and owes nothing to a bottleneck.""",
        r"L = \mathrm{CE}(W f + b, y)",
        BRANSON,
    )
    search: ClassVar = {"model.dropout": Uniform(0, 0.7)}
    takes_continuous = frozenset({"concepts"})
    no_concepts = "it predicts no concepts"

    def __init__(self, config: ModelConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.dropout = nn.Dropout(config.dropout)
        self.head = nn.Linear(problem.features, self.outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def encode(self, features: Tensor) -> Tensor:
        return self.head(self.dropout(features))

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return state

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        return {"task": self.task_loss(state, batch.target)}
