"""A new model and a new metric, swept against two baselines: `python examples/tanh_cbm.py`."""

import torch
from torch import Tensor

from cbmcore import (
    Batch,
    ConceptModel,
    Correction,
    ModelConfig,
    Observed,
    Problem,
    Step,
    register_metric,
    register_model,
)
from sweeps import Arm, ByPreset, LogUniform, Study


class TanhConfig(ModelConfig):
    concept_weight: float = 1.0


@register_model("tanh")
class TanhCbm(ConceptModel):
    """The head reads tanh(logit), and a correction writes -1 or 1."""

    Config = TanhConfig

    def __init__(self, config: TanhConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.encoder = torch.nn.Linear(problem.features, self.columns.width)
        self.head = torch.nn.Linear(self.columns.width, self.outputs)

    def encode(self, features: Tensor) -> Tensor:
        return self.encoder(features)

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        if correction is None:
            return self.head(state.tanh())
        return self.head(torch.where(correction.mask, 2 * correction.values - 1, state.tanh()))

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        concept = self.config.concept_weight * self.columns.loss(state, batch.concepts, batch.known)
        return {"task": self.task_loss(self.predict(state), batch.target), "concept": concept}


@register_metric("undecided")
def undecided(seen: Observed, observe: object) -> dict[str, float]:
    return {"undecided": ((seen.probabilities - 0.5).abs() < 0.25).float().mean().item()}


STUDY = Study(
    question="Does squashing the logits help corrections?",
    base={"data.name": "toy_birds", "train.epochs": ByPreset(1, 15, 60), "eval.metrics": "undecided"},
    arms=[
        Arm(name, {"model.name": name}, search={"model.concept_weight": LogUniform(0.1, 3)})
        for name in ("tanh", "cbm", "minimal")
    ],
    seeds=ByPreset(1, 3, 5),
    samples=ByPreset(1, 4, 16),
)

if __name__ == "__main__":
    STUDY.main()
