"""The hard CBM (Havasi et al., 2022): the head sees independent Bernoulli samples of the concepts."""

from typing import ClassVar

from torch import Tensor

from cbmcore.base.about import About
from cbmcore.base.ranges import LogUniform
from cbmcore.models.baselines.sampled import SCBM_TRAINING, SampledConfig, SampledModel
from cbmcore.models.protocol import Batch, Correction, Problem, Step, register_model


@register_model("hard")
class Hard(SampledModel):
    """The hard CBM. Its state is the concepts' logits [B, D]."""

    Config = SampledConfig
    about = About(
        "The head reads sampled bits, so it can't read anything from their probabilities.",
        r"q = \frac{1}{M} \sum_m \mathrm{softmax}(h(b^m)), \quad b_j^m \sim \mathrm{Bernoulli}(p_j)",
        "Havasi et al. (2022), Addressing Leakage in Concept Bottleneck Models",
        "Training is straight-through. Evaluation reuses one stored draw of the noise, as in `arcbm` and `scbm`.",
    )
    authors: ClassVar = SCBM_TRAINING
    search: ClassVar = {"model.concept_weight": LogUniform(0.02, 3)}

    def __init__(self, config: SampledConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.encoder = config.encoder(problem.features, self.columns.width)

    def prepare(self, train: Batch, features: object) -> None:
        self.encoder[-1].get_parameter("bias").data.copy_(self.columns.prior_logits(train.concepts, train.known))

    def encode(self, features: Tensor) -> Tensor:
        return self.encoder(features)

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self.average(self.clamped_bits(state[:, None], correction))

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        bits = self.relaxed_bits(state[:, None].expand(-1, self.config.samples, -1), step.progress)
        return {
            "task": self.task_loss(self.average(bits), batch.target),
            "concept": self.config.concept_weight * self.columns.loss(state, batch.concepts, batch.known),
        }
