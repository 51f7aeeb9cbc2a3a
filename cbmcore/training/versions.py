"""The version numbers that tell a stored run's training from today's."""

from cbmcore.data.dataset import Dataset
from cbmcore.models.baselines.hard import Hard
from cbmcore.models.baselines.intcem import IntCem
from cbmcore.models.bottleneck_model import BottleneckConfig
from cbmcore.training.config import RunConfig


def training_version(config: RunConfig, dataset: Dataset) -> int:
    """Return the version of a config's training. A stored run with another version is marked as outdated.

    It is the model's `training_version`, plus one for each feature whose training has been corrected once.
    """
    version = config.model_type.training_version
    if getattr(config.model, "level_sampling", "all") == "random":
        version += 1
    if config.train.balance_concepts and not config.model_type.no_concepts:
        version += 1
    if config.backbone.frozen and _was_once_packed(config, dataset):
        version += 1
    return version


def _was_once_packed(config: RunConfig, dataset: Dataset) -> bool:
    is_own = bool(config.model.extra_loss) or not config.model_type.__module__.startswith("cbmcore.")
    is_short_intcem = config.model_type is IntCem and config.concept_count(dataset) <= 2
    return is_own or is_short_intcem


def id_tags(config: RunConfig) -> list[str]:
    """Return the words that released run ids hash beside the config. Changing one retrains those runs."""
    tags = []
    if isinstance(config.model, BottleneckConfig) and config.model.training_corrections > 0:
        tags.append("whole corrections")
    if issubclass(config.model_type, Hard):
        tags.append("true bits")
    return tags
