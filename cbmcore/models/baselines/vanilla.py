"""A black box of the same shape: a D-dimensional z trained on the task alone."""

from typing import ClassVar

from torch import Tensor

from cbmcore.config.about import About
from cbmcore.config.ranges import Uniform
from cbmcore.models.bottleneck_model import LayersConfig
from cbmcore.models.cbm import KOH_TRAINING
from cbmcore.models.layers.heads import perceptron
from cbmcore.models.protocol import Batch, ConceptModel, Correction, Problem, Step, register_model


@register_model("vanilla")
class Vanilla(ConceptModel):
    """A plain network of a CBM's shape, without a concept loss."""

    Config = LayersConfig
    about = About(
        "The plain network: a CBM's shape without its concept loss. It can't be corrected.",
        r"L = \mathrm{CE}(h(z), y)",
    )
    authors: ClassVar = KOH_TRAINING
    search: ClassVar = {"model.dropout": Uniform(0, 0.7)}
    takes_continuous = frozenset({"concepts", "target"})
    no_concepts = "it predicts no concepts"

    def __init__(self, config: LayersConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.encoder = config.encoder(problem.features, self.columns.width)
        self.head = perceptron(self.columns.width, config.head_hidden, self.outputs)

    def encode(self, features: Tensor) -> Tensor:
        return self.encoder(features)

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self.head(state)

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        return {"task": self.task_loss(self.head(state), batch.target)}
