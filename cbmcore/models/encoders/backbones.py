"""The feature extractor g_θ: a timm model, a Hugging Face encoder, a built-in network or the user's own."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbmcore.config.errors import UserError
from cbmcore.config.section import Section
from cbmcore.data.images.inputs import ImageArray, ImageFiles
from cbmcore.data.inputs import Inputs, SeveralInputs, Vectors, input_kind, inputs_of_type
from cbmcore.data.texts.inputs import Texts
from cbmcore.models.encoders import hub_encoders
from cbmcore.models.encoders.hub_encoders import HubEncoder
from cbmcore.models.encoders.inner_layers import OUTPUT, LayerLayout, parse_layers, read_layers, resolved_layers
from cbmcore.models.encoders.own_backbones import BACKBONES, FrozenKeys, frozen_keys
from cbmcore.models.encoders.small_networks import BUILT_IN, FOR_IMAGES, FOR_VECTORS
from cbmcore.models.encoders.timm_encoders import timm_facts, timm_model

_CHOICES = {
    "features": ", ".join(FOR_VECTORS),
    "images": f"{', '.join(FOR_IMAGES)}, a timm name, or hf:OWNER/NAME",
    "text": "Hugging Face's text encoders, such as hf:sentence-transformers/all-MiniLM-L6-v2",
}


class BackboneConfig(Section):
    """The `backbone.*` keys."""

    prefix = "backbone"
    file_fields = ("weights",)

    name: str = "auto"
    """A timm name, `hf:OWNER/NAME`, a Hugging Face folder, `small_cnn`, `two_conv`, `resnet20`, `identity`, `mlp`, or
    your own. `auto` is `identity` for feature columns, `small_cnn` for drawn images, and else one of the next two."""
    for_images: str = "resnet18.a1_in1k"
    """What `auto` means for image files. A name may end with its image size, as in `resnet50@160`."""
    for_text: str = "hf:sentence-transformers/all-MiniLM-L6-v2"
    """What `auto` means for text, and the encoder of a text that comes with images."""
    frozen: bool = True
    """Train on cached features. Built-in networks have no weights to freeze and are always trained."""
    pretrained: bool = True
    """Start from the published weights. If false, they are random."""
    weights: str = ""
    """A safetensors file for a timm model or for your own, used instead of any download."""
    image_size: int | None = Field(None, ge=8, le=1024)
    """The side of the network's input, or its height if it isn't square. Default: the backbone's own."""
    max_tokens: PositiveInt | None = None
    """Cut each text to this many tokens. Default: as many as the encoder takes."""
    layers: str = OUTPUT
    """Which of the encoder's layers give the features, counted from 1, such as `3,6,9,12` or `3-6-9-12`. `output` is
    its usual pooled output, and `quarters` the layers at each quarter of its depth, if it has layers."""
    aux_weight: float = Field(0.0, ge=0)
    """Weight of the loss on the auxiliary output, which only a fine-tuned Inception-v3 has, from 299 px."""
    normalise: bool = True
    """Standardise pixels with the backbone's own statistics, or ImageNet's. If false, they run from 0 to 1."""

    @property
    def family(self) -> Literal["built_in", "own", "hub", "timm"]:
        if self.name in BUILT_IN or self.name == "auto":
            return "built_in"
        if self.name in BACKBONES.entries:
            return "own"
        return "hub" if hub_encoders.is_on_hub(self.name) else "timm"

    def paths(self) -> dict[str, Path]:
        folder = hub_encoders.local_folder(self.name) if self.family == "hub" else None
        return super().paths() | ({"name": folder} if folder else {})

    def identity(self) -> dict[str, Any]:
        if self.family == "hub":
            identity = self.changed_values() | hub_encoders.keys_of_files(self.name)
        else:
            keys = self.frozen_keys()
            identity = super().identity() | ({"starts_with": keys.weights} if keys else {})
        if self.name != "auto" and "for_text" in identity:
            identity["for_text"] = hub_encoders.keys_of_files(self.for_text)
        return identity

    def frozen_keys(self) -> FrozenKeys | None:
        """Return the hashes of a user's frozen backbone, whose name says nothing of its weights."""
        if self.family != "own" or not self.frozen or BACKBONES[self.name].reads != "images":
            return None
        return frozen_keys(BACKBONES[self.name], self.image_size or BACKBONES[self.name].image_size)

    def resolve(self, inputs: Inputs | None) -> Self:
        """Check the backbone against the inputs and spell out its name, so that a run id names the weights."""
        if self.name == "auto" and inputs is None:
            return self
        if isinstance(inputs, SeveralInputs):
            return self._resolve_several(inputs)
        fields = type(self).model_fields
        changes: dict[str, Any] = {key: fields[key].default for key in ("for_images", "for_text")}
        # Settings that were made for the usual backbone keep it.
        for_images = changes["for_images"] if self.weights or not self.pretrained else self.for_images
        by_kind = {Vectors: "identity", ImageArray: "small_cnn", ImageFiles: for_images, Texts: self.for_text}
        name = by_kind[type(inputs)] if self.name == "auto" and inputs is not None else self.name
        if self.name == "auto" and re.search(r"@\d+$", name):
            name, _, size = name.rpartition("@")
            changes["image_size"] = self.image_size or int(size)
        config = self.model_copy(update=changes | {"name": name})
        config._check(inputs)

        changes = {"max_tokens": self.max_tokens if inputs is None or isinstance(inputs, Texts) else None}
        if self.layers != OUTPUT and inputs is not None:
            changes["layers"] = resolved_layers(self.layers, config._depth(inputs), name)
        has_auxiliary_output = name.startswith("inception_v3") and (config.image_size or 299) >= 299
        if self.frozen or self.layers != OUTPUT or not has_auxiliary_output:
            changes["aux_weight"] = 0.0
        if config.family == "built_in":
            changes["frozen"] = name == "identity"
        elif config.family == "own":
            has_weights = bool(self.weights) or "frozen" in self.model_fields_set
            changes["frozen"] = self.frozen and has_weights and BACKBONES[name].reads == "images"
        elif config.family == "timm":
            changes["name"] = timm_facts(name)["name"]
        elif hub_encoders.local_folder(name):
            changes["name"] = f"{hub_encoders.PREFIX}{hub_encoders.local_folder(name)}"
        return config.model_copy(update=changes)

    def _resolve_several(self, inputs: SeveralInputs) -> Self:
        """The keys are those of the first input's encoder. A text that comes after images has `for_text`."""
        config = self.resolve(inputs.parts[0].given)
        if not config.frozen:
            raise UserError(
                f"Several inputs for each case need a frozen encoder, and {config.name} would be trained. Choose a "
                "pretrained one with backbone.frozen=true, or keep one input."
            )
        for part, texts in inputs_of_type(inputs, Texts):
            of_text = config if part is inputs.parts[0] else type(self)(for_text=self.for_text).resolve(texts)
            config = config.model_copy(update={"for_text": of_text.name, "max_tokens": self.max_tokens})
        return config

    def for_input(self, kind: str) -> Self:
        """Return the keys of the encoder of one of a case's several inputs, given its kind."""
        if kind == "features":
            return type(self)(name="identity")
        if kind == "text" and self.name != self.for_text:
            return type(self)(name=self.for_text, max_tokens=self.max_tokens)
        alone = {"for_text": type(self)().for_text, "max_tokens": self.max_tokens if kind == "text" else None}
        return self.model_copy(update=alone)

    def _depth(self, inputs: Inputs) -> int:
        """Return how many layers can be read."""
        encoder = hub_encoder_for(self, inputs)
        if encoder:
            return hub_encoders.depth_of(self.name, encoder)
        return timm_facts(self.name)["depth"] if self.family == "timm" else 0

    def _check(self, inputs: Inputs | None) -> None:
        is_file = self.weights.endswith(".safetensors") and Path(self.weights).is_file()
        if self.weights and not (is_file and self.family in ("timm", "own")):
            raise UserError(
                f"backbone.weights={self.weights} must be an existing .safetensors file for a timm model or your own. "
                "Other checkpoints are pickles, which are never loaded: safetensors.torch.save_file converts one."
            )
        if inputs is None:
            return
        if self.family == "timm":
            timm_facts(self.name)
        if self.family == "own":
            reads = [BACKBONES[self.name].reads]
        elif self.family == "hub":
            reads = ["images", "text"]
        else:
            reads = ["features" if self.name in FOR_VECTORS else "images"]
        kind = input_kind(inputs)
        if kind not in reads:
            shown = "feature columns" if kind == "features" else kind
            raise UserError(f"backbone.name={self.name} can't read {shown}. Choose from: {_CHOICES[kind]}.")
        hub_encoder_for(self, inputs)


def hub_encoder_for(config: BackboneConfig, inputs: Inputs) -> HubEncoder | None:
    if config.family != "hub":
        return None
    encoder = hub_encoders.hub_encoder(config.name, "text" if isinstance(inputs, Texts) else "images")
    return replace(encoder, max_tokens=min(encoder.max_tokens, config.max_tokens or encoder.max_tokens))


class Backbone(nn.Module):
    """The network from images [B, 3, *shape], tokens [B, L] or vectors [B, *shape] to features [B, width]."""

    def __init__(
        self,
        config: BackboneConfig,
        shape: tuple[int, ...],
        load_weights: bool = True,
        encoder: HubEncoder | None = None,
    ) -> None:
        super().__init__()
        weights = config.weights if load_weights else ""
        pretrained = load_weights and (config.pretrained or bool(weights))
        with torch.random.fork_rng(devices=[], enabled=config.frozen):
            if config.frozen:  # Random frozen weights must be the same ones wherever they are rebuilt.
                torch.default_generator.manual_seed(0)
            if encoder:
                self.body: nn.Module = hub_encoders.Pooled(config.name, encoder, pretrained)
                self.width = self._measured_width(config.name, encoder.reads, shape)
            elif config.family == "own":
                self.body = BACKBONES[config.name].build(shape[0], weights)
                self.width = self._measured_width(config.name, BACKBONES[config.name].reads, shape)
            elif config.family == "timm":
                self.body, self.width = timm_model(config.name, shape, pretrained, weights, config.aux_weight > 0)
            else:
                self.body, self.width = BUILT_IN[config.name](shape[0])
        self.body.to(memory_format=torch.channels_last)
        self._layers = parse_layers(config.layers)
        self._layout: LayerLayout | None = None
        self.layer_widths = [self.width]
        """How many of the features each layer gives, in their order."""
        if config.layers != OUTPUT:
            self._layout = LayerLayout.of_transformers(self.body) if encoder else LayerLayout.of_timm(self.body)
            self._measure_layers(_blank_batch(encoder.reads if encoder else "images", shape), config.frozen)

    def _measure_layers(self, batch: Tensor, is_frozen: bool) -> None:
        """Set the widths. Weights past the deepest layer get no gradient, so they are kept out of training."""
        assert self._layout
        with torch.set_grad_enabled(not is_frozen):
            features = read_layers(self.body.eval(), self._layout, self._layers, batch)
            if not is_frozen:
                torch.cat(features, 1).sum().backward()
                for parameter in self.body.parameters():
                    parameter.requires_grad_(parameter.grad is not None)
                self.body.zero_grad()
        self.layer_widths = [of_layer.shape[1] for of_layer in features]
        self.width = sum(self.layer_widths)

    @torch.no_grad()
    def _measured_width(self, name: str, reads: str, sample_shape: tuple[int, ...]) -> int:
        batch = _blank_batch(reads, sample_shape)
        try:
            output = self.body.eval()(batch)
        except (RuntimeError, ValueError, TypeError) as error:
            raise UserError(f"The backbone {name} can't read a batch of shape {list(batch.shape)}: {error}") from None
        if not isinstance(output, Tensor) or output.ndim != 2:
            found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise UserError(f"The backbone {name} must give a tensor [batch, width], not {found}. Pool or flatten it.")
        return output.shape[1]

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """The features, followed in training by those of an auxiliary output."""
        if self._layout:
            return (torch.cat(read_layers(self.body, self._layout, self._layers, inputs), 1),)
        output = self.body(inputs)
        if isinstance(output, Tensor):
            return (output,)
        return output if self.training else output[:1]


def _blank_batch(reads: str, sample_shape: tuple[int, ...]) -> Tensor:
    shape = {"images": (2, 3, *sample_shape), "features": (2, *sample_shape), "text": (2, 4)}[reads]
    return torch.zeros(shape, dtype=torch.int32 if reads == "text" else torch.float32)
