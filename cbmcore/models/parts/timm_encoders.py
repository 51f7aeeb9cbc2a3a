"""Any timm model as the backbone."""

from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from cbmcore.base.cache import cached_json, digest
from cbmcore.base.errors import UserError, unknown
from cbmcore.models.parts.own_backbones import BACKBONES
from cbmcore.models.parts.small_networks import BUILT_IN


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
        own = model.pretrained_cfg
        facts = {key: own.get(key) for key in ("crop_pct", "interpolation", "mean", "std", "fixed_input_size")}
        return facts | {
            "name": name if ":" in name else ".".join(filter(None, [own["architecture"], own.get("tag")])),
            "size": own["input_size"][-1],
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
        }

    return cached_json(f"backbones/{digest(name, version('timm'))}.json", look_up)


def timm_model(name: str, size: int, pretrained: bool, weights: str, with_auxiliary: bool) -> tuple[nn.Module, int]:
    import timm

    options: dict[str, Any] = {"img_size": size} if timm_facts(name)["fixed_input_size"] else {}
    if with_auxiliary:
        options["aux_logits"] = True
    if weights:
        options["pretrained_cfg_overlay"] = {"file": weights, "custom_load": False}
    try:
        # The auxiliary classifier has 1,000 outputs in the published weights, so it is removed after loading.
        model = timm.create_model(name, pretrained, num_classes=None if with_auxiliary else 0, **options)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Could not load the weights of {name}: {str(error).splitlines()[0][:160]}\n"
            "Offline, pass them with --set backbone.weights=FILE.safetensors."
        ) from None
    width = getattr(model, "head_hidden_size", None) or model.num_features
    if with_auxiliary:
        auxiliary = nn.Linear(model.AuxLogits.fc.in_features, width)
        model.reset_classifier(0)
        model.AuxLogits.fc = auxiliary
    return model, width
