"""Starting a run from a parent's weights: what it takes over, and what the two must have in common."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from cbmcore.built_in import MODELS
from cbmcore.config.errors import UserError, some
from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.exposure import Exposure
from cbmcore.data.inputs import Vectors, input_names
from cbmcore.data.statistics.ordering import METHODS, read_order
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.protocol import ModelConfig, Problem
from cbmcore.training.config import RunConfig
from cbmcore.training.network import Blueprint, Network

_SAME_BACKBONE = ("name", "pretrained", "weights", "image_size", "max_tokens", "layers", "normalise", "for_text")
_ANY_WIDTH = 256


@dataclass(frozen=True)
class ParentWeights:
    """The trained network that a run starts from."""

    blueprint: Blueprint
    network: dict[str, Tensor]
    exposure: Exposure | None
    """None for weights that were stored without it."""

    def standardised_width(self, backbone: BackboneConfig) -> int:
        """Return how many features a child must standardise, since its head was trained on standardised ones."""
        return 0 if backbone.frozen else self.blueprint.vector_size or self.blueprint.standardised_width

    def load_into(self, network: Network) -> None:
        """Give a child's network these weights. The statistics of its concepts stay those of its own data."""
        tensors = {name: tensor for name, tensor in self.network.items() if not name.startswith("model.columns.")}
        if network.backbone and self.blueprint.backbone.frozen:
            frozen = self.blueprint.pipeline.build()
            tensors |= {f"backbone.{name}": tensor for name, tensor in frozen.state_dict().items()}
        network.load_state_dict(network.state_dict() | tensors)


@dataclass(frozen=True)
class ParentFacts:
    """What a child is checked against. It is known before the parent has been trained."""

    backbone: BackboneConfig
    model: ModelConfig
    concepts: tuple[Variable, ...]
    target: Variable
    input_names: tuple[str, ...]
    side_inputs: int
    data_fingerprint: str
    exposure: Exposure | None

    @classmethod
    def of_weights(cls, weights: ParentWeights, data_fingerprint: str) -> Self:
        blueprint = weights.blueprint
        shape = (blueprint.concepts, blueprint.target, blueprint.input_names, blueprint.side_inputs)
        return cls(blueprint.backbone, blueprint.model, *shape, data_fingerprint, weights.exposure)

    @classmethod
    def of_config(cls, config: RunConfig, dataset: Dataset) -> Self:
        shape = (
            _concepts_of(config, dataset),
            dataset.target,
            input_names(dataset.inputs),
            len(config.model.side_names()),
        )
        return cls(config.backbone, config.model, *shape, dataset.fingerprint, Exposure.of(dataset))


def _concepts_of(config: RunConfig, dataset: Dataset) -> tuple[Variable, ...]:
    """Return the concepts that a config uses, in its order if a file gives that, and otherwise in the data's."""
    is_ranked = config.model.order in METHODS
    order = range(len(dataset.concepts)) if is_ranked else read_order(dataset, config.model.order).tolist()
    return tuple(dataset.concepts[j] for j in order[: config.concept_count(dataset)])


def check_parent(name: str, parent: ParentFacts, config: RunConfig, dataset: Dataset) -> None:
    """Refuse a parent whose weights don't fit a config, or that has seen its validation or test rows."""
    differences = [*_backbone_differences(parent.backbone, config.backbone), *_data_differences(parent, dataset)]
    differences = differences or list(_model_differences(parent, config, dataset))
    if differences:
        raise UserError(f"The parent {name} doesn't fit: {'; '.join(differences)}.")
    if parent.data_fingerprint == dataset.fingerprint:
        return
    if parent.exposure is None:
        raise UserError(f"The parent {name} is from other data, and its weights don't say which rows it has seen.")
    validation, test = parent.exposure.leaked_rows(dataset)
    if validation or test:
        raise UserError(
            f"The parent {name} was trained on {validation:,} of this run's validation rows, and trained or tuned on "
            f"{test:,} of its test rows. That would inflate its scores. Give both the same splits and folds."
        )


def _backbone_differences(parent: BackboneConfig, child: BackboneConfig) -> Iterator[str]:
    for key in _SAME_BACKBONE:
        if getattr(parent, key) != getattr(child, key):
            yield f"its backbone.{key} is {getattr(parent, key)}, not {getattr(child, key)}"
    if not parent.frozen and child.frozen:
        yield "its backbone was trained, so this run needs backbone.frozen=false"
    if not parent.frozen and bool(parent.aux_weight) != bool(child.aux_weight):
        yield f"its backbone.aux_weight is {parent.aux_weight:g}, not {child.aux_weight:g}"


def _data_differences(parent: ParentFacts, dataset: Dataset) -> Iterator[str]:
    present = {(concept.name, concept.kind, concept.values) for concept in dataset.concepts}
    lacking = [
        concept.name for concept in parent.concepts if (concept.name, concept.kind, concept.values) not in present
    ]
    if lacking:
        yield f"the data lacks its concepts {some(lacking)}, or gives them other values"
    if parent.target.values != dataset.target.values:
        yield f"its classes are {some(parent.target.values) or 'none'}, not {some(dataset.target.values) or 'none'}"
    if isinstance(dataset.inputs, Vectors) and parent.input_names != dataset.inputs.names:
        yield f"its features are {some(parent.input_names)}, not {some(dataset.inputs.names)}"


def _model_differences(parent: ParentFacts, config: RunConfig, dataset: Dataset) -> Iterator[str]:
    if len(parent.concepts) != config.concept_count(dataset):
        yield f"it has {len(parent.concepts)} concepts, not {config.concept_count(dataset)}"
        return
    if config.model.order in METHODS:
        has_its_order = parent.model.order == config.model.order
    else:  # A file may have moved, so its content decides.
        has_its_order = _concepts_of(config, dataset) == parent.concepts
    if not has_its_order:
        yield f"its model.order is {parent.model.order}, not {config.model.order}"
    problem = Problem(parent.concepts, parent.target, _ANY_WIDTH, parent.side_inputs)
    if isinstance(dataset.inputs, Vectors):
        problem = replace(problem, features=dataset.inputs.values.shape[1])
    if _tensor_shapes(parent.model, problem) != _tensor_shapes(config.model, problem):
        theirs = parent.model.dotted()
        ours = config.model.dotted()
        keys = [key for key in ours if key in theirs and theirs[key] != ours[key] and not isinstance(ours[key], float)]
        yield from (f"its {key} is {theirs[key]}, not {ours[key]}" for key in keys)
        yield "its layers have other shapes"


def _tensor_shapes(model: ModelConfig, problem: Problem) -> dict[str, torch.Size]:
    with torch.random.fork_rng(devices=[]):
        return {name: tensor.shape for name, tensor in MODELS[model.name](model, problem).state_dict().items()}
