"""A backbone and a concept model as one module, with everything that inference needs."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from cbmcore.built_in import MODELS
from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.images.preprocessing import Preprocessing
from cbmcore.data.inputs import Vectors
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.encoders.hub_encoders import HubEncoder
from cbmcore.models.encoders.joined_encoders import JoinedEncoders
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.models.encoders.small_networks import BUILT_IN
from cbmcore.models.protocol import LOSSES, Batch, ConceptModel, ModelConfig, Problem, Step
from cbmcore.runtime.device import autocast
from cbmcore.training.config import RunConfig, within


@dataclass(frozen=True)
class Blueprint:
    """All that fixes a network's shape, as plain data."""

    backbone: BackboneConfig
    model: ModelConfig
    concepts: tuple[Variable, ...]
    target: Variable
    preprocessing: Preprocessing | None
    """None unless the dataset holds images."""
    vector_size: int
    """The length of those vectors or of a frozen backbone's features; 0 if the network reads pixels or tokens."""
    side_inputs: int
    precision: str
    encoder: HubEncoder | None = None
    input_names: tuple[str, ...] = ()
    """The columns that the features or the text came from, if they came from a table."""
    decimal: str = "auto"
    """That table's decimal mark."""
    gaps: tuple[int, ...] = ()
    """The features that were sometimes empty. Each gets a further input, which is 1 where it is."""
    side_names: tuple[str, ...] = ()
    reading: dict[str, Any] = field(default_factory=dict)
    """How that table's columns were read."""
    standardised_width: int = 0
    """For a trained backbone whose head began on frozen features: how many features are standardised as those were."""
    parts: tuple[Pipeline, ...] = ()
    """Where a case has several inputs, the pipeline of each."""

    @property
    def reads(self) -> str:
        return self.pipeline.reads

    @property
    def pipeline(self) -> Pipeline:
        pipeline = Pipeline(self.backbone, self.precision, self.preprocessing, self.encoder, parts=self.parts)
        if pipeline.reads == "features":
            return replace(pipeline, vector_size=self.vector_size + len(self.gaps))
        return pipeline

    @property
    def each_input(self) -> tuple[Pipeline, ...]:
        """The pipeline of each input that a case has, as that input is given."""
        if self.reads == "features":
            return (replace(self.pipeline, vector_size=self.vector_size, gaps=self.gaps),)
        return self.pipeline.each_input

    def to_json(self) -> dict[str, Any]:
        plain = asdict(replace(self, backbone=None, model=None, parts=()))  # type: ignore[arg-type]
        parts = [part.part_to_json() for part in self.parts]
        return plain | {"backbone": self.backbone.dotted(), "model": self.model.dotted(), "parts": parts}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        model_config = MODELS[fields["model"]["model.name"]].Config
        backbone = BackboneConfig.parse(within(fields["backbone"], "backbone"))
        return cls(
            backbone,
            model_config.parse(model_config.former_values() | within(fields["model"], "model")),
            tuple(map(Variable.from_json, fields["concepts"])),
            Variable.from_json(fields["target"]),
            fields["preprocessing"] and Preprocessing.from_json(fields["preprocessing"]),
            fields["vector_size"],
            fields["side_inputs"],
            fields["precision"],
            fields["encoder"] and HubEncoder(**fields["encoder"]),
            tuple(fields["input_names"]),
            fields["decimal"],
            tuple(fields["gaps"]),
            tuple(fields["side_names"]),
            fields["reading"],
            fields["standardised_width"],
            tuple(Pipeline.part_from_json(part, backbone) for part in fields.get("parts", ())),
        )

    def build_frozen(self, load_weights: bool = True) -> nn.Module:
        """Build the frozen encoders that stand before the network in an export."""
        return JoinedEncoders(self.pipeline, load_weights) if self.parts else self.pipeline.build(load_weights)


class Network(nn.Module):
    """The backbone and the concept model, as one module.

    A frozen backbone isn't part of it: its cached features are the network's input.
    """

    vector_mean: Tensor
    vector_std: Tensor
    target_scale: Tensor
    """The training mean and standard deviation of a continuous target."""

    def __init__(self, blueprint: Blueprint, load_weights: bool = True) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.preprocessing = None if blueprint.vector_size else blueprint.preprocessing
        self.backbone = None if blueprint.backbone.frozen else blueprint.pipeline.build(load_weights)
        features = self.backbone.width if self.backbone else blueprint.vector_size + len(blueprint.gaps)
        problem = Problem(blueprint.concepts, blueprint.target, features, blueprint.side_inputs)
        self.model = MODELS[blueprint.model.name](blueprint.model, problem)
        width = blueprint.vector_size or blueprint.standardised_width
        self.register_buffer("vector_mean", torch.zeros(width))
        self.register_buffer("vector_std", torch.ones(width))
        self.register_buffer("target_scale", torch.tensor([0.0, 1.0]))

    def train(self, mode: bool = True) -> Self:
        """Set the mode. If the head began on frozen features, batch normalisation keeps its pretrained statistics."""
        super().train(mode)
        if self.backbone and self.blueprint.standardised_width:
            for module in self.backbone.modules():
                if getattr(module, "track_running_stats", False):
                    module.training = False
        return self

    def standardise(self, vectors: Tensor) -> Tensor:
        """Standardise feature vectors. A missing feature gets the training mean, and a flag."""
        values = (vectors - self.vector_mean) / self.vector_std
        if not self.blueprint.gaps:
            return values
        flags = vectors[:, list(self.blueprint.gaps)].isnan().float()
        if self.blueprint.parts:  # Together the flags are scaled as one more input, so that they aren't drowned.
            flags = flags * (self.blueprint.vector_size / len(self.blueprint.parts) / len(self.blueprint.gaps)) ** 0.5
        return torch.cat([values.nan_to_num(), flags], 1)

    def features(self, inputs: Tensor, augment: str = "none", draws: Tensor | None = None) -> tuple[Tensor, ...]:
        """uint8 pixels, tokens or standardised vectors to features, followed by any auxiliary ones."""
        if self.backbone is None:
            return (inputs,)
        if self.preprocessing:
            inputs = self.preprocessing(inputs, augment, draws)
        with autocast(inputs.device, self.blueprint.precision):
            features, *auxiliary = (output.float() for output in self.backbone(inputs))
        if self.blueprint.standardised_width:
            features = (features - self.vector_mean) / self.vector_std
        return features, *auxiliary

    def forward(
        self,
        inputs: Tensor,
        starts_at: str,
        batch: Batch,
        step: Step,
        augment: str = "none",
        draws: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the loss terms of a batch. `starts_at` says whether `inputs` are inputs, features or states."""
        outputs = self.features(inputs, augment, draws) if starts_at == "inputs" else (inputs,)
        state, *auxiliary = outputs if starts_at == "state" else map(self.model.encode, outputs)
        terms = self.model.loss_terms(state, batch, step)
        for other in auxiliary:
            loss = torch.stack(list(self.model.loss_terms(other, batch, step).values())).sum()
            terms["auxiliary"] = self.blueprint.backbone.aux_weight * loss
        name = self.blueprint.model.extra_loss
        if name:
            terms[name] = self.blueprint.model.extra_loss_weight * LOSSES[name](self.model, state, batch)
        return terms


def sketch_model(config: RunConfig, dataset: Dataset) -> ConceptModel:
    """Build the config's model at about its real size but without a backbone, to inspect it before training."""
    if isinstance(dataset.inputs, Vectors):
        features = dataset.inputs.values.shape[1]
    else:
        features = 256 if config.backbone.name in BUILT_IN else 2048
    side = config.model.side_inputs(dataset)
    concepts = dataset.concepts[: config.concept_count(dataset)]
    problem = Problem(concepts, dataset.target, features, 0 if side is None else side.shape[1])
    with torch.random.fork_rng(devices=[]):
        return config.model_type(config.model, problem)
