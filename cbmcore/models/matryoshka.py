"""The Matryoshka CBM of Chen et al.: a head for each prefix of the concepts, so that the first few suffice.

L = Σ_d λ_d · task(head_d(z_1..d)) + α · Σ_j concept_j(z_j)
"""

from typing import ClassVar

from cbmcore.config.about import MATRYOSHKA, About
from cbmcore.config.ranges import Choice, Range
from cbmcore.models.bottleneck_model import CONCEPT_WEIGHT_RANGE, BottleneckModel, NestedConfig
from cbmcore.models.cbm import Cbm, SoftConfig
from cbmcore.models.protocol import register_model


class MatryoshkaConfig(NestedConfig, SoftConfig):
    """The keys of the soft bottleneck with nested heads."""


LEVEL_WEIGHTS_RANGE: dict[str, Range] = {"model.level_weights": Choice("uniform", "power:-0.5", "power:0.5")}


@register_model("matryoshka")
class Matryoshka(BottleneckModel):
    """The Matryoshka CBM of Chen et al. The paper gives no training settings, so it gets Koh's."""

    Config = MatryoshkaConfig
    about = About(
        """A CBM with a head for each level d, which reads only the first d concepts. Concepts are ordered by mRMR:
        relevant to the label, and not redundant. `model.shared_head` gives the paper's efficient form.""",
        r"L = \sum_d \lambda_d \, \mathrm{CE}(h_d(z_{1:d}), y) + \alpha \sum_j \mathrm{BCE}(z_j, c_j)",
        MATRYOSHKA,
        """The heads also see corrections in training. Without that, on 200 classes, a small head learns to use leaked
        information, and corrections make it worse. `model.training_corrections=0` with
        `model.correction=mean` gives the paper's model. The paper has no training settings, so it gets Koh's. With one
        random level a step, we multiply that level's loss by the number of levels, so that the task loss keeps its
        expectation.""",
    )
    authors: ClassVar = Cbm.authors
    authors_by_mode: ClassVar = Cbm.authors_by_mode
    search: ClassVar = CONCEPT_WEIGHT_RANGE | LEVEL_WEIGHTS_RANGE
