"""The version of a config's training. Runs of different versions are never averaged."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from cbmcore.data.dataset import Dataset
from cbmcore.data.inputs import Vectors
from cbmcore.data.ordering import is_reordered_by_gaps
from cbmcore.training.config import RunConfig

REVISIONS: dict[str, Callable[[RunConfig], bool]] = {
    "One random level a step has the task loss of all levels, in expectation": (
        lambda config: getattr(config.model, "level_sampling", "all") == "random"
    ),
    "Imbalance weights don't shift the logits, and reach SCBM": (
        lambda config: config.train.balance_concepts and not config.model_type.no_concepts
    ),
}
"""Each change to training that only some configs feel, with a test for those. Entries are never removed. A change
that every config of a model feels raises that model's `training_version` instead."""


def training_version(config: RunConfig) -> int:
    return config.model_type.training_version + sum(applies(config) for applies in REVISIONS.values())


def corrections_felt(config: RunConfig, dataset: Dataset) -> tuple[str, ...]:
    """The corrections that only some data feels. They enter a run's id, so runs on other data keep theirs."""
    felt = ["own scale"] if _has_features_on_other_scales(dataset) else []
    if config.model.order in ("mrmr", "relevance") and is_reordered_by_gaps(dataset, config.model.order):
        felt.append("gaps")
    return tuple(felt)


@lru_cache(maxsize=8)
def _has_features_on_other_scales(dataset: Dataset) -> bool:
    """Whether some feature varies by its own scale and not by that of all features, or the other way round."""
    if not isinstance(dataset.inputs, Vectors) or dataset.inputs.values.size == 0:
        return False
    values = np.asarray(dataset.inputs.values, np.float32)[dataset.rows("train")]
    std, mean = values.std(0, dtype=float, ddof=1), values.mean(0, dtype=float)
    return bool(((std > 1e-6 * std.mean()) != (std > 1e-7 * np.abs(mean))).any())
