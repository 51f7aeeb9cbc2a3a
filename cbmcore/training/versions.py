"""The version of a config's training. Runs of different versions are never averaged."""

from collections.abc import Callable

from cbmcore.training.config import RunConfig

REVISIONS: dict[str, Callable[[RunConfig], bool]] = {}
"""Each change to training that only some configs feel, with a test for those. Entries are never removed. A change
that every config of a model feels raises that model's `training_version` instead."""


def training_version(config: RunConfig) -> int:
    return config.model_type.training_version + sum(applies(config) for applies in REVISIONS.values())
