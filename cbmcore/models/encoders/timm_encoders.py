"""Any timm model as the backbone."""

import math
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from cbmcore.config.digests import digest
from cbmcore.config.errors import Unavailable, UserError, some, unknown
from cbmcore.data.images.inputs import Fit
from cbmcore.data.images.preprocessing import Preprocessing
from cbmcore.models.encoders.inner_layers import LayerLayout
from cbmcore.models.encoders.own_backbones import BACKBONES
from cbmcore.models.encoders.small_networks import BUILT_IN
from cbmcore.runtime.cache import cached_json

_FACTS = ("input_size", "fixed_input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
_FACTS_VERSION = 2
_CLASSIFIERS = ("fc", "AuxLogits.fc")  # Of Inception-v3.
_FIT_OF_CROP_MODE: dict[str, Fit] = {"center": "crop", "squash": "stretch", "border": "pad"}


@cache
def timm_facts(name: str) -> dict[str, Any]:
    """A timm model's full name, preprocessing and size. Cached, since importing timm takes seconds."""

    def look_up() -> dict[str, Any]:
        import timm

        try:
            with torch.device("meta"):
                model = timm.create_model(name, num_classes=0)
        except (RuntimeError, ValueError):
            if "/" in name and ":" not in name:
                raise UserError(f"Unknown backbone '{name}'. For a Hugging Face encoder, write hf:{name}.") from None
            names = [*BUILT_IN, *BACKBONES.entries, *timm.list_models(), *timm.list_pretrained()]
            raise unknown("backbone", name, names) from None
        published = model.pretrained_cfg
        full_name = ".".join(filter(None, [published["architecture"], published.get("tag")]))
        return {key: published.get(key) for key in _FACTS} | {
            "name": name if ":" in name else full_name,
            "depth": len(LayerLayout.of_timm(model).modules),
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
        }

    return cached_json(f"backbones/{digest(name, version('timm'), _FACTS_VERSION)}.json", look_up)


def timm_preprocessing(name: str, height: int | None = None) -> Preprocessing:
    """The transform with which timm evaluates this model, at its published size or at another height."""
    facts = timm_facts(name)
    _, published_height, published_width = facts["input_size"]
    height = height or published_height
    width = round(published_width * height / published_height)
    share = facts["crop_pct"] or 1
    return Preprocessing(
        size=(height, width),
        resized=(math.floor(height / share), math.floor(width / share)),
        crop=True,
        interpolation=facts["interpolation"],
        mean=tuple(facts["mean"]),
        std=tuple(facts["std"]),
        fit=_FIT_OF_CROP_MODE[facts["crop_mode"] or "center"],
    )


def timm_model(
    name: str, shape: tuple[int, ...], pretrained: bool, weights: str, with_auxiliary: bool
) -> tuple[nn.Module, int]:
    """The network without its classifier, and the width of its features."""
    options: dict[str, Any] = {}
    if timm_facts(name)["fixed_input_size"]:
        options["img_size"] = shape[0] if shape[0] == shape[1] else shape
    # timm's published Inception-v3 has no auxiliary layers, so those start at random unless a user's file has them.
    # With a number of classes that isn't the file's, timm leaves out its classifiers and allows missing layers.
    options |= {"aux_logits": True, "num_classes": 1} if with_auxiliary else {"num_classes": 0}
    if weights:
        options["pretrained_cfg_overlay"] = {"file": weights, "custom_load": False}
        options["pretrained_cfg_overlay"] |= {"classifier": _CLASSIFIERS} if with_auxiliary else {}
    elif name.startswith("vit_") and name.endswith(".openai"):  # timm's own file of these weights is a pickle.
        options["pretrained_cfg_overlay"] = {"hf_hub_filename": "open_clip_model.safetensors"}
    model = _create_model(name, pretrained, weights, options)
    if weights:
        with torch.random.fork_rng(devices=[]):
            _require_loaded(name, weights, model, _create_model(name, pretrained, weights, options))
    width = getattr(model, "head_hidden_size", None) or model.num_features
    if with_auxiliary:
        auxiliary = nn.Linear(model.AuxLogits.fc.in_features, width)
        model.reset_classifier(0)
        model.AuxLogits.fc = auxiliary
    return model, width


def _create_model(name: str, pretrained: bool, weights: str, options: dict[str, Any]) -> Any:
    import timm

    try:
        return timm.create_model(name, pretrained, **options)
    except Exception as error:  # The hub's client, safetensors and each model's own loader all raise their own kinds.
        cause = " ".join(str(error).split())[:300]
        if weights:
            raise UserError(f"backbone.weights={weights} doesn't fit {name}: {cause}") from None
        if not pretrained:
            raise UserError(f"The backbone {name} can't be built: {cause}") from None
        raise Unavailable(
            f"Could not load the weights of {name}: {cause}\n"
            "Offline, pass them with --set backbone.weights=FILE.safetensors."
        ) from None


def _require_loaded(name: str, weights: str, model: nn.Module, second: nn.Module) -> None:
    """Refuse a weights file that lacks a layer. timm leaves such a layer at random, so two loaded models differ."""
    tensors = second.state_dict()
    differing = [key for key, tensor in model.state_dict().items() if not torch.equal(tensor, tensors[key])]
    missing = [key for key in differing if not key.startswith(("fc.", "AuxLogits."))]
    if missing:
        raise UserError(f"backbone.weights={weights} doesn't fit {name}: it lacks {some(missing, 3)}.")
