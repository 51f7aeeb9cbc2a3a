"""A run's whole config: four validated sections, addressed by dotted keys."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

from cbmcore.built_in import MODELS, SOURCES
from cbmcore.config.errors import UserError, some, unknown
from cbmcore.config.section import Mark, Section
from cbmcore.config.train import TrainConfig
from cbmcore.data.checks.sizes import check_cells
from cbmcore.data.dataset import Dataset
from cbmcore.data.source import DataSource
from cbmcore.data.statistics.ordering import METHODS, read_order
from cbmcore.data.summary.describe import lack_of_inputs
from cbmcore.data.test_sets import parse_test_sets
from cbmcore.models.baselines.phrases import PhrasesConfig
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.protocol import LOSSES, ConceptModel, ModelConfig


class Unsuited(UserError):
    """The model isn't defined for such data."""


def section_types(values: Mapping[str, Any]) -> dict[str, type[Section]]:
    """Return the class of each section, given the dataset and model that the values name."""
    for key in ("data.name", "model.name"):
        if key not in values:
            raise UserError(f"The config needs {key}.")
    source = SOURCES[values["data.name"]]
    model = MODELS[values["model.name"]]
    return {"data": source, "backbone": BackboneConfig, "model": model.Config, "train": TrainConfig}


def all_section_types() -> tuple[type[Section], ...]:
    """Return the section classes of every registered dataset and model."""
    return *SOURCES.entries.values(), BackboneConfig, *(model.Config for model in MODELS.entries.values()), TrainConfig


@cache
def keys_marked(mark: Mark, sections: tuple[type[Section], ...]) -> set[str]:
    return {key for section in sections for key, info in section.dotted_fields().items() if mark in info.metadata}


def within(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the keys that start with a prefix, without it."""
    return {key.removeprefix(f"{prefix}."): value for key, value in values.items() if key.startswith(f"{prefix}.")}


@dataclass(frozen=True)
class RunConfig:
    """All the keys that decide how one run is trained."""

    data: DataSource
    backbone: BackboneConfig
    model: ModelConfig
    train: TrainConfig

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        types = section_types(values)
        keys = [key for section in types.values() for key in section.dotted_keys()]
        unknown_names = values.keys() - keys
        if unknown_names:
            raise unknown("key", min(unknown_names), keys)
        sections: dict[str, Any] = {prefix: section.parse(within(values, prefix)) for prefix, section in types.items()}
        return cls(**sections)

    @property
    def sections(self) -> tuple[Section, ...]:
        return self.data, self.backbone, self.model, self.train

    @property
    def model_type(self) -> type[ConceptModel]:
        return MODELS[self.model.name]

    def dotted(self) -> dict[str, Any]:
        return {key: value for section in self.sections for key, value in section.dotted().items()}

    def identity(self) -> dict[str, Any]:
        return {section.prefix: section.identity() for section in self.sections}

    def on_gpus(self) -> Self:
        """Spell out the precision of fine-tuning on GPUs, so that the run's id differs from that of a CPU's run."""
        is_fine_tuning = not self.backbone.frozen and self.backbone.family != "built_in"
        if not is_fine_tuning or self.train.precision != "auto":
            return self
        return replace(self, train=self.train.model_copy(update={"precision": "bf16"}))

    def concept_count(self, dataset: Dataset) -> int:
        return self.model.top_k or len(dataset.concepts)

    def resolve(self, dataset: Dataset | None) -> Self:
        """Refuse what can't work, and settle what depends on other keys or on the data."""
        config = replace(self, backbone=self.backbone.resolve(dataset.inputs if dataset else None))
        model = self.model_type
        name = self.model.name
        if self.train.mode not in model.modes:
            raise UserError(f"{name} has no train.mode={self.train.mode}. It offers: {', '.join(model.modes)}.")
        if model.needs_frozen_backbone and not config.backbone.frozen:
            raise Unsuited(f"{name} works on fixed features. Choose a pretrained backbone with backbone.frozen=true.")
        if self.model.extra_loss:
            LOSSES.check(self.model.extra_loss)
        if self.train.mode == "independent":
            config = replace(config, model=self.model.for_independent_training())
        if dataset is not None:
            config._check_against(dataset)
        return config

    def _check_against(self, dataset: Dataset) -> None:
        model = self.model_type
        name = self.model.name
        count = len(dataset.concepts)
        problem = lack_of_inputs(dataset)
        if problem:
            raise UserError(problem)
        check_cells(dataset)
        if self.concept_count(dataset) > count:
            raise UserError(f"model.top_k={self.model.top_k}, but the data has {count} concepts.")
        further_sets = parse_test_sets(self.data.common("test_sets"))
        has_noise = dataset.test_noise or any(further.noise for further in further_sets)
        if has_noise and isinstance(self.model, PhrasesConfig):
            raise Unsuited(f"{name} reads CLIP's similarities, which test noise doesn't reach. Leave it out.")
        self.model.levels(self.concept_count(dataset))
        if self.model.order not in METHODS:
            read_order(dataset, self.model.order)
        continuous = [concept.name for concept in dataset.concepts if concept.kind == "continuous"]
        if continuous and "concepts" not in model.takes_continuous and not model.no_concepts:
            raise Unsuited(
                f"{name} is defined for binary and categorical concepts only, and these are continuous: "
                f"{some(continuous)}. Leave them or the model out."
            )
        if not dataset.is_classification and "target" not in model.takes_continuous:
            raise Unsuited(f"{name} is defined for classes only, and the target '{dataset.target.name}' is continuous.")


def unused_head_rate(config: RunConfig, model: ConceptModel) -> str | None:
    """Return a warning if `train.head_lr` is set and the model has no head for it to apply to."""
    if config.train.head_lr is None or list(model.head_parameters()):
        return None
    return (
        f"train.head_lr has no effect on {config.model.name}, which names no task head. "
        "Call that submodule `head`, or define `head_parameters`."
    )
