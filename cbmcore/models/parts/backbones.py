"""The feature extractor g_θ: any timm model or a built-in network."""

from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from cbmcore.base.cache import cached_json, digest
from cbmcore.base.errors import UserError, unknown
from cbmcore.base.section import Section
from cbmcore.data.images import Preprocessing
from cbmcore.data.inputs import ImageArray, ImageFiles, Inputs, Vectors
from cbmcore.models.parts.small_networks import BUILT_IN, FOR_IMAGES, FOR_VECTORS

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class BackboneConfig(Section):
    prefix = "backbone"
    file_fields = ("weights",)

    name: str = "auto"
    """A timm name; `small_cnn`, `two_conv` or `resnet20`; `identity` or `mlp` for feature columns. `auto` is
    `resnet18.a1_in1k` for image files, `small_cnn` for rendered images and `identity` for features."""
    frozen: bool = True
    """Train on cached features. Built-in networks have no weights to freeze and are always trained."""
    pretrained: bool = True
    """Download timm's weights. If false, they are random."""
    weights: str = ""
    """A safetensors file in timm's layout, used instead of the download."""
    image_size: int | None = Field(None, ge=8, le=1024)
    """The side of the network's input. Default: the backbone's own."""
    aux_weight: float = Field(0.0, ge=0)
    """Weight of the loss on the auxiliary output, which only a fine-tuned Inception-v3 has, from 299 px."""
    normalise: bool = True
    """Standardise pixels with the backbone's own statistics, or ImageNet's. If false, they run from 0 to 1."""

    def resolve(self, inputs: Inputs | None) -> Self:
        """Check it against the inputs and spell out the name, so that a run id names the weights."""
        name = self.name
        if name == "auto":
            if inputs is None:
                return self
            name = {Vectors: "identity", ImageArray: "small_cnn", ImageFiles: "resnet18.a1_in1k"}[type(inputs)]
        if inputs is not None and isinstance(inputs, Vectors) != (name in FOR_VECTORS):
            kind, fitting = (
                ("feature columns", [*FOR_VECTORS])
                if isinstance(inputs, Vectors)
                else ("images", [*FOR_IMAGES, "a timm name"])
            )
            raise UserError(f"backbone.name={name} can't read {kind}. Choose from: {', '.join(fitting)}.")
        if self.weights and (
            name in BUILT_IN or not self.weights.endswith(".safetensors") or not Path(self.weights).is_file()
        ):
            raise UserError(f"backbone.weights={self.weights} must be an existing .safetensors file for a timm model.")
        has_auxiliary = not self.frozen and name.startswith("inception_v3") and (self.image_size or 299) >= 299
        config = self if has_auxiliary else self.model_copy(update={"aux_weight": 0.0})
        if name in BUILT_IN:
            return config.model_copy(update={"name": name, "frozen": name == "identity"})
        return config.model_copy(update={"name": timm_facts(name)["name"]})


@cache
def timm_facts(name: str) -> dict[str, Any]:
    """A timm model's full name, preprocessing and size. Cached, since importing timm takes seconds."""

    def look_up() -> dict[str, Any]:
        import timm

        try:
            with torch.device("meta"):
                model = timm.create_model(name, num_classes=0)
        except RuntimeError:
            raise unknown("backbone", name, [*BUILT_IN, *timm.list_models(), *timm.list_pretrained()]) from None
        own = model.pretrained_cfg
        facts = {key: own.get(key) for key in ("crop_pct", "interpolation", "mean", "std", "fixed_input_size")}
        return facts | {
            "name": name if ":" in name else ".".join(filter(None, [own["architecture"], own.get("tag")])),
            "size": own["input_size"][-1],
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
        }

    return cached_json(f"backbones/{digest(name, version('timm'))}.json", look_up)


def preprocessing_for(config: BackboneConfig, inputs: ImageArray | ImageFiles) -> Preprocessing:
    own = _own_preprocessing(config, inputs)
    return own if config.normalise else replace(own, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))


def _own_preprocessing(config: BackboneConfig, inputs: ImageArray | ImageFiles) -> Preprocessing:
    native = inputs.size if isinstance(inputs, ImageArray) else None
    if config.name in BUILT_IN:
        size = config.image_size or (224 if config.name == "two_conv" else native or 64)
        return Preprocessing(size, native or size, False, "bilinear", *_IMAGENET)
    facts = timm_facts(config.name)
    size = config.image_size or facts["size"]
    stored = native or max(size, int(size / (facts["crop_pct"] or 1)))
    return Preprocessing(
        size, stored, native is None, facts["interpolation"], tuple(facts["mean"]), tuple(facts["std"])
    )


class Backbone(nn.Module):
    """Images [B, 3, size, size] or vectors [B, size] to features [B, width]."""

    def __init__(self, config: BackboneConfig, size: int, load_weights: bool = True) -> None:
        super().__init__()
        if config.name in BUILT_IN:
            self.body, self.width = BUILT_IN[config.name](size)
        else:
            with torch.random.fork_rng(devices=[], enabled=config.frozen):
                if config.frozen:  # Random frozen weights must be the same ones wherever they are rebuilt.
                    torch.default_generator.manual_seed(0)
                self.body, self.width = _timm_model(config, size, load_weights)
        self.body.to(memory_format=torch.channels_last)

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """The features, followed in training by those of an auxiliary output."""
        output = self.body(inputs)
        if isinstance(output, Tensor):
            return (output,)
        return output if self.training else output[:1]


def _timm_model(config: BackboneConfig, size: int, load_weights: bool) -> tuple[nn.Module, int]:
    import timm

    options: dict[str, Any] = {"img_size": size} if timm_facts(config.name)["fixed_input_size"] else {}
    if config.aux_weight:
        options["aux_logits"] = True
    if config.weights and load_weights:
        options["pretrained_cfg_overlay"] = {"file": config.weights, "custom_load": False}
    pretrained = load_weights and (config.pretrained or bool(config.weights))
    try:
        # The auxiliary classifier has 1,000 outputs in the published weights, so it is removed after loading.
        model = timm.create_model(config.name, pretrained, num_classes=None if config.aux_weight else 0, **options)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Could not load the weights of {config.name}: {str(error).splitlines()[0][:160]}\n"
            "Offline, pass them with --set backbone.weights=FILE.safetensors."
        ) from None
    width = getattr(model, "head_hidden_size", None) or model.num_features
    if config.aux_weight:
        auxiliary = nn.Linear(model.AuxLogits.fc.in_features, width)
        model.reset_classifier(0)
        model.AuxLogits.fc = auxiliary
    return model, width
