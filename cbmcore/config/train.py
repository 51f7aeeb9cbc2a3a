"""The `train.*` keys, and the learning-rate schedule that they describe."""

import math
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from cbmcore.config.section import Mark, Section

START_FROM = "train.start_from"


class TrainConfig(Section):
    """The `train.*` keys."""

    prefix = "train"

    mode: Literal["joint", "sequential", "independent"] = "joint"
    """Train all at once, or the concepts first and then the head on predicted or on true concepts."""
    epochs: Annotated[PositiveInt, Mark.SAME_STEP] = 60
    """Passes over the training set."""
    start_from: Annotated[str, Mark.SAME_STEP] = ""
    """Begin with a stored run's weights and settings: `RESULTS#ARM`, `RESULTS#RUN_ID`, or `#ARM` for an earlier arm of
    the same study."""
    head_epochs: PositiveInt | None = None
    """Passes for the head, when it is trained second. Default: `train.epochs`."""
    batch_size: PositiveInt = 128
    """Samples per optimiser step, over all workers."""
    accumulation: PositiveInt = 1
    """Pass each worker's share of a batch in this many pieces, to save memory."""
    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    """The optimiser."""
    lr: float = Field(3e-3, gt=0)
    """The peak learning rate."""
    head_lr: float | None = Field(None, gt=0)
    """Learning rate of the task heads. Default: `train.lr`."""
    backbone_lr: float | None = Field(None, gt=0)
    """Learning rate of the backbone. Default: `train.lr`."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """Momentum of SGD."""
    weight_decay: float = Field(0.01, ge=0)
    """Weight decay of all parameters."""
    schedule: Annotated[Literal["one_cycle", "cosine", "step", "plateau", "constant"], Mark.SAME_STEP] = "one_cycle"
    """How the rates change within each phase. `one_cycle` rises for 30% of the steps and then falls."""
    step_epochs: Annotated[PositiveInt, Mark.SAME_STEP] = 20
    """The `step` schedule lowers the rates after every so many epochs."""
    step_factor: float = Field(0.1, gt=0)
    """Decay factor of the `step` and `plateau` schedules."""
    plateau_epochs: Annotated[PositiveInt, Mark.SAME_STEP] = 10
    """The `plateau` schedule lowers the rates after so many epochs without a better `train.monitor`."""
    clip_norm: float | None = Field(None, gt=0)
    """Scale down a gradient whose norm is larger than this."""
    keep: Literal["last", "best"] = "last"
    """Report the weights of the last epoch, or of the one with the best `train.monitor`."""
    patience: Annotated[PositiveInt | None, Mark.SAME_STEP] = None
    """End a phase after so many epochs without a better `train.monitor`."""
    min_delta: Annotated[float, Mark.SAME_STEP] = Field(0.0, ge=0)
    """A value of `train.monitor` counts as better only if it gains more than this share of the best so far."""
    monitor: Literal["score", "accuracy", "loss"] = "score"
    """The validation value that `keep`, `patience` and `plateau` watch. While only concepts train, it is their loss."""
    balance_concepts: Annotated[bool, Mark.SAME_STEP] = False
    """Weight each concept's loss by negatives / positives on train. Its probabilities stay calibrated."""
    balance_scope: Literal["positives", "both"] = "positives"
    """Whether `balance_concepts` weights only the `positives`, or `both` values as Koh et al. do."""
    balance_classes: Annotated[bool, Mark.SAME_STEP] = False
    """Weight each class inversely to its frequency on train."""
    augment: Literal["none", "flip", "crop"] = "none"
    """Augmentation while a backbone trains. `flip`: colour jitter and flips. `crop`: also random resized crops."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Precision of a pretrained backbone; the rest is always fp32. `auto` is bf16 for fine-tuning on GPUs, and
    otherwise fp32. `fp16` uses loss scaling."""
    compile: bool = False
    """Pass a trained backbone through `torch.compile`."""

    @property
    def watches_validation(self) -> bool:
        return self.keep == "best" or self.patience is not None or self.schedule == "plateau"

    def rate(self, step: int, steps: int, epoch: int) -> float:
        """Return the share of the peak learning rate at a step. As a pure function, it needs no checkpoint."""

        def ease(start: float, end: float, share: float) -> float:
            return end + (start - end) * (1 + math.cos(math.pi * share)) / 2

        if self.schedule == "one_cycle":
            peak = 0.3 * steps - 1
            if step < peak:
                return ease(1 / 25, 1, step / peak)
            return ease(1, 4e-6, (step - peak) / (steps - 1 - peak)) if steps > 1 else 1.0
        if self.schedule == "cosine":
            return ease(1, 0, step / steps)
        return self.step_factor ** (epoch // self.step_epochs) if self.schedule == "step" else 1.0
