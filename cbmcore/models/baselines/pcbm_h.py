"""The post-hoc CBM with a residual."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.train import TrainConfig
from cbmcore.models.baselines.pcbm import Pcbm, PcbmConfig
from cbmcore.models.layers.summed import Summed
from cbmcore.models.protocol import Batch, Correction, Phase, Problem, Step, register_model


class PcbmHConfig(PcbmConfig):
    """The keys of `pcbm_h`."""

    residual_decay: float = Field(1e-3, ge=0)
    """Weight of the mean squared weight of the residual."""


@register_model("pcbm_h")
class PcbmH(Pcbm):
    """A post-hoc CBM plus a linear residual. The state is the scores [B, D], and then the residual's logits [B, C]."""

    Config = PcbmHConfig
    about = About(
        "A trained `pcbm` is frozen, and a linear map of the features is added. No correction reaches that.",
        r"q = \mathrm{softmax}(W z + R f + r)",
        "Yuksekgonul et al. (2023), Post-hoc Concept Bottleneck Models",
        "As for `pcbm`.",
    )
    authors: ClassVar = Pcbm.authors | {"train.optimizer": "adam", "train.batch_size": 64, "train.head_epochs": 20}

    def __init__(self, config: PcbmHConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.dropout = nn.Dropout(config.dropout)
        self.residual = nn.Linear(problem.features, self.outputs)
        for parameter in self.residual.parameters():
            nn.init.zeros_(parameter)

    def phases(self, train: TrainConfig) -> list[Phase]:
        return [Phase("head", train.epochs, "state"), Phase("residual", train.head_epochs or train.epochs)]

    def encode(self, features: Tensor) -> Tensor:
        return torch.cat([super().encode(features), self.residual(self.dropout(features))], 1)

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return super().predict(state, correction) + state[:, self.columns.width :]

    def summed(self, state: Tensor, correction: Correction | None) -> Summed:
        return super().summed(state, correction)._replace(offset=self.head.bias + state[:, self.columns.width :])

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        if step.phase == "head":
            return super().loss_terms(state, batch, step)
        output = super().predict(state).detach() + state[:, self.columns.width :]
        penalty = self.config.residual_decay * self.residual.weight.square().mean()
        return {"task": self.task_loss(output, batch.target), "residual": penalty}
