"""The hard CBM (Havasi et al., 2022): the head sees independent Bernoulli samples of the concepts."""

from typing import ClassVar

import torch
from torch import Tensor

from cbmcore.config.about import About
from cbmcore.config.ranges import Uniform
from cbmcore.config.train import TrainConfig
from cbmcore.models.baselines.sampled import SCBM_TRAINING, SampledConfig, SampledModel
from cbmcore.models.protocol import Batch, Correction, Phase, Problem, Step, register_model


@register_model("hard")
class Hard(SampledModel):
    """The hard CBM. Its state is the concepts' logits [B, D]."""

    Config = SampledConfig
    about = About(
        """The concepts are trained first, and the head then on the true concepts. So no task gradient reaches the
        encoder. In use the head reads sampled bits, and can't read anything from their probabilities.""",
        r"q = \frac{1}{M} \sum_m \mathrm{softmax}(h(b^m)), \quad b_j^m \sim \mathrm{Bernoulli}(p_j)",
        "Havasi et al. (2022), Addressing Leakage in Concept Bottleneck Models",
        """Where a concept is unknown, the head is trained on a sample of it. Evaluation reuses one stored draw of the
        noise, as in `arcbm` and `scbm`.""",
    )
    authors: ClassVar = SCBM_TRAINING | {"train.epochs": 200, "train.head_epochs": 100}
    search: ClassVar = {"model.dropout": Uniform(0, 0.6)}
    training_version = 2

    def __init__(self, config: SampledConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.encoder = config.encoder(problem.features, self.columns.width)

    def phases(self, train: TrainConfig) -> list[Phase]:
        return [Phase("concepts", train.epochs), Phase("independent", train.head_epochs or train.epochs, "state")]

    def prepare(self, train: Batch, features: object) -> None:
        self.encoder[-1].get_parameter("bias").data.copy_(self.columns.prior_logits(train.concepts, train.known))

    def encode(self, features: Tensor) -> Tensor:
        return self.encoder(features)

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self.average(self.clamped_bits(state[:, None], correction))

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        if step.phase == "concepts":
            return {"concept": self.config.concept_weight * self.columns.loss(state, batch.concepts, batch.known)}
        sampled = (torch.rand_like(state) < state.sigmoid()).float()
        return {"task": self.task_loss(self.head(torch.where(batch.known, batch.concepts, sampled)), batch.target)}
