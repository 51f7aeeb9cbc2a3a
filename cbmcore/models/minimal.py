"""The Minimal CBM of Almudévar et al., whose codes carry their concepts and little else, with flat or nested heads.

L = Σ_d λ_d · task(head_d(μ + ε)) + β · Σ_j concept_j(z_j) + γ · 0.2 · Σ_j (μ_j − prototype_j)²
"""

from typing import ClassVar, Literal

from pydantic import Field

from cbmcore.config.about import MINIMAL, About
from cbmcore.config.ranges import LogUniform, Range, Uniform
from cbmcore.models.bottleneck_model import CONCEPT_WEIGHT_RANGE, BottleneckConfig, BottleneckModel, NestedConfig
from cbmcore.models.layers.bottlenecks import Bottleneck, Minimal
from cbmcore.models.layers.columns import Columns
from cbmcore.models.matryoshka import LEVEL_WEIGHTS_RANGE
from cbmcore.models.protocol import register_model


class MinimalConfig(BottleneckConfig):
    """The keys of `minimal`, whose codes are noisy and are pulled to prototypes."""

    categorical: Literal["one_vs_rest", "softmax"] = "softmax"
    ib_weight: float = Field(0.5, ge=0)
    """Weight of the information-bottleneck loss (Minimal γ)."""
    prototype_scale: float = Field(3.0, gt=0)
    """Size of the prototypes (Minimal λ)."""

    def bottleneck(self, columns: Columns) -> Bottleneck:
        return Minimal(columns, self.prototype_scale, self.ib_weight, self.categorical == "softmax")


class MinimalMatryoshkaConfig(NestedConfig, MinimalConfig):
    """The keys of the minimal bottleneck with nested heads."""


_BOTTLENECK_RANGES: dict[str, Range] = {"model.ib_weight": LogUniform(0.05, 3), "model.prototype_scale": Uniform(2, 5)}


@register_model("minimal")
class MinimalCbm(BottleneckModel):
    """The Minimal CBM of Almudévar et al."""

    Config = MinimalConfig
    about = About(
        """A CBM whose codes are noisy in training, and are pulled to a prototype of the true value. That leaves
        them little room to carry anything else. A correction writes the prototype.""",
        r"L = \mathrm{CE}(h(\mu + \epsilon), y) + \beta L_c + 0.2 \gamma \sum_j (\mu_j - \lambda (2 c_j - 1))^2",
        MINIMAL,
        """The 0.2 is in the authors' code and not in their paper; with it, their tabulated γ means the same here.
        Our concept head is affine with a positive slope, since their three ReLU units can all die. The head also
        sees corrections in training, unless `model.training_corrections=0`.""",
    )
    authors: ClassVar = {
        "model.concept_weight": 0.1, "model.ib_weight": 0.1, "model.encoder_hidden": 1024, "model.head_hidden": 256,
        "train.optimizer": "sgd", "train.lr": 2e-2, "train.weight_decay": 4e-5, "train.batch_size": 128,
        "train.epochs": 250, "train.schedule": "step", "train.step_epochs": 100, "train.balance_concepts": True,
        "train.augment": "crop", "model.training_corrections": 0.0,
    }  # fmt: skip
    search: ClassVar = CONCEPT_WEIGHT_RANGE | _BOTTLENECK_RANGES


@register_model("minimal_matryoshka")
class MinimalMatryoshka(BottleneckModel):
    """The Minimal CBM's bottleneck, with the Matryoshka CBM's heads."""

    Config = MinimalMatryoshkaConfig
    about = About(
        "Ours: the Minimal bottleneck, read by nested heads.",
        r"L = \sum_d \lambda_d \, \mathrm{CE}(h_d(z_{1:d}), y) + \beta L_c + \gamma L_{\text{prototypes}}",
    )
    authors: ClassVar = MinimalCbm.authors
    search: ClassVar = CONCEPT_WEIGHT_RANGE | _BOTTLENECK_RANGES | LEVEL_WEIGHTS_RANGE
