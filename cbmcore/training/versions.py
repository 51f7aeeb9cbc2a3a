"""The version of a config's training. Runs of different versions are never averaged."""

from collections.abc import Callable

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
