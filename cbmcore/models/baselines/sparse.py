"""The Sparse CBM (Semenov et al., 2024): h = A u on CLIP's image-phrase logits u, and class logits B h."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import LogUniform
from cbmcore.models.baselines.phrases import PhraseModel, PhrasesConfig
from cbmcore.models.protocol import Batch, Problem, Step, register_model

_CLIP_LOGIT_SCALE = 100.0


class SparseConfig(PhrasesConfig):
    """The keys of `sparse`."""

    clip: str = "ViT-L-14-quickgelu/openai"
    variant: Literal["gumbel", "l1"] = "gumbel"
    """The loss on the concept layer: Gumbel-softmax over both axes of h, or an L1 penalty on A."""
    temperature: float = Field(1.0, gt=0)
    """Temperature of the Gumbel softmax."""
    sparsity: float = Field(1e-3, ge=0)


@register_model("sparse")
class Sparse(PhraseModel):
    """The Sparse CBM. Its state is the concept layer's output."""

    Config = SparseConfig
    about = About(
        "A concept layer A on CLIP's image-phrase logits u. It needs what `label_free` needs, and can't be corrected.",
        r"L = \mathrm{CE}(B A u, y) + L_{\text{Gumbel}}(A u) \quad \text{or} \quad + \lambda \|A\|_1",
        "Semenov et al. (2024), Sparse Concept Bottleneck Models",
        """We use the dataset's official split, and train the head. An explanation calls each output of A by its phrase,
        as the authors do, though A mixes them. Its export holds CLIP's image tower, and needs the extra `clip`.""",
    )
    authors: ClassVar = {
        "train.optimizer": "adam", "train.lr": 3e-4, "train.weight_decay": 0.0, "train.batch_size": 128,
        "train.epochs": 10, "train.schedule": "constant",
    }  # fmt: skip
    search: ClassVar = {"train.lr": LogUniform(1e-4, 1e-2)}
    reads_side_inputs = True

    def __init__(self, config: SparseConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.concept_layer = nn.Linear(problem.side_inputs, problem.side_inputs, bias=False)
        self.head = nn.Linear(problem.side_inputs, self.outputs, bias=False)

    def encode(self, features: Tensor) -> Tensor:
        return self.concept_layer(_CLIP_LOGIT_SCALE * features[:, -self.problem.side_inputs :])

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        if self.config.variant == "l1":
            penalty = self.config.sparsity * self.concept_layer.weight.abs().sum() / self.problem.side_inputs
        else:
            noisy = (state - torch.empty_like(state).exponential_().clamp_(min=1e-10).log()) / self.config.temperature
            penalty = -(noisy.log_softmax(0) + noisy.log_softmax(1)).mean() / 2
        return {"task": self.task_loss(self.head(state), batch.target), self.config.variant: penalty}
