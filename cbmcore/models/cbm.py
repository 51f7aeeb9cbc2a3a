"""The plain CBM of Koh et al. (2020), whose head reads the concepts' logits or probabilities.

L = task(head(z)) + α · Σ_j concept_j(z_j)
"""

from typing import Annotated, ClassVar, Literal, Self

from cbmcore.config.about import KOH, About
from cbmcore.config.ranges import Value
from cbmcore.config.section import Formerly, Mark
from cbmcore.models.bottleneck_model import AS_PUBLISHED, CONCEPT_WEIGHT_RANGE, BottleneckConfig, BottleneckModel
from cbmcore.models.layers.bottlenecks import Bottleneck, LogitCorrection, Logits, Probabilities
from cbmcore.models.layers.columns import Columns
from cbmcore.models.protocol import register_model


class SoftConfig(BottleneckConfig):
    """The keys of `cbm`, whose head reads logits or probabilities."""

    head_input: Literal["logits", "probabilities"] = "logits"
    """What the head reads. Independent training always uses probabilities."""
    correction: Annotated[LogitCorrection, Formerly("mean"), Mark.SAME_STEP] = "fixed"
    """What a correction writes to a logit: a `fixed` ±5, its training `mean` given the true value, or its 5th or 95th
    `percentile`. Corrections in training always write ±5."""

    def for_independent_training(self) -> Self:
        correction = "mean" if self.correction == "fixed" else self.correction  # It has no effect on probabilities.
        changes = {"head_input": "probabilities", "correction": correction}
        return super().for_independent_training().model_copy(update=changes)

    def bottleneck(self, columns: Columns) -> Bottleneck:
        if self.head_input == "probabilities":
            return Probabilities(self.categorical == "softmax")
        return Logits(columns.width, self.correction)


# Koh et al. train for up to 1,000 epochs, and stop after 100 without a gain. The fixed 300 are ours.
KOH_TRAINING: dict[str, Value] = {
    "train.optimizer": "sgd", "train.lr": 1e-3, "train.weight_decay": 4e-4, "train.batch_size": 64,
    "train.epochs": 300, "train.schedule": "constant", "train.augment": "crop", "backbone.aux_weight": 0.4,
}  # fmt: skip
# Their concept network has a mean over the 112 concepts where we have a sum, and their head is trained apart.
_KOH_TWO_STAGES: dict[str, Value] = {
    "model.concept_weight": 1 / 112, "train.lr": 0.01, "train.head_lr": 1e-3, "train.weight_decay": 4e-5,
}  # fmt: skip


@register_model("cbm")
class Cbm(BottleneckModel):
    """The CBM of Koh et al. (2020).

    They divide the joint loss by 1 + 112 · 0.01, which the rate and the decay absorb here.
    """

    Config = SoftConfig
    about = About(
        "The plain CBM. An encoder gives a logit for each concept, and the head reads those or their probabilities.",
        r"L = \mathrm{CE}(h(z), y) + \alpha \sum_j \mathrm{BCE}(z_j, c_j)",
        KOH,
        """The head starts at zero and also sees corrections in training, and a correction writes ±5.
        `model.training_corrections=0` with `model.correction=percentile` gives Koh's model. Each concept's bias starts
        at its training prior, since from zero a rare one takes thousands of steps. Images get each backbone's own
        preprocessing.""",
    )
    authors: ClassVar = (
        KOH_TRAINING
        | AS_PUBLISHED
        | {
            "model.concept_weight": 0.01,
            "train.lr": 1e-3 / 2.12,
            "train.weight_decay": 4e-4 * 2.12,
            "train.balance_concepts": True,
            "train.balance_scope": "both",
        }
    )
    authors_by_mode: ClassVar = {
        "sequential": _KOH_TWO_STAGES | {"train.head_epochs": 1000},
        "independent": _KOH_TWO_STAGES | {"train.head_epochs": 500},
    }
    search: ClassVar = CONCEPT_WEIGHT_RANGE
