"""Which keys have no effect on a run, given its other keys. Searching their values would only show noise."""

from collections.abc import Collection

from cbmcore.data.dataset import Dataset
from cbmcore.data.inputs import input_kind
from cbmcore.models.baselines.phrases import PhrasesConfig
from cbmcore.training.config import RunConfig
from cbmcore.training.network import sketch_model

_RATES = {"train.lr", "train.head_lr"}
_HEAD_SHARES: dict[object, float] = {}
"""For each model that was built to find out, the share of its tensors that belong to its head."""


def inert_keys(config: RunConfig, dataset: Dataset | None, keys: Collection[str]) -> dict[str, str]:
    """Return those of the keys that have no effect on a resolved config, each with the reason."""
    train = config.train
    is_frozen = config.backbone.frozen
    has_one_phase = train.mode == "joint" and not config.model_type.offers("phases")
    has_images = dataset is None or input_kind(dataset.inputs) == "images"
    checks = [
        ("train.momentum", train.optimizer != "sgd", f"{train.optimizer} has none"),
        ("train.step_epochs", train.schedule != "step", "the schedule isn't step"),
        ("train.step_factor", train.schedule not in ("step", "plateau"), "the schedule is neither step nor plateau"),
        ("train.plateau_epochs", train.schedule != "plateau", "the schedule isn't plateau"),
        ("train.monitor", not train.watches_validation, "nothing watches validation"),
        ("train.min_delta", not train.watches_validation, "nothing watches validation"),
        ("train.head_epochs", has_one_phase, "the head isn't trained apart"),
        ("train.balance_scope", not train.balance_concepts, "train.balance_concepts is off"),
        ("train.augment", is_frozen or not has_images, "no backbone trains on images"),
        ("train.backbone_lr", is_frozen, "the backbone is frozen"),
        ("backbone.layers", config.backbone.family in ("built_in", "own"), "the backbone has no layers to read"),
        ("train.compile", is_frozen, "the backbone is frozen"),
        ("model.extra_loss_weight", not config.model.extra_loss, "there is no model.extra_loss"),
    ]
    inert = {key: reason for key, is_inert, reason in checks if is_inert}
    if dataset is not None and _RATES.intersection(keys) and train.head_lr is not None:
        inert |= _inert_rates(config, dataset)
    return {key: reason for key, reason in inert.items() if key in keys}


def _inert_rates(config: RunConfig, dataset: Dataset) -> dict[str, str]:
    if isinstance(config.model, PhrasesConfig):  # Building it would run CLIP.
        return {}
    shape = config.model_type, repr([value for value in config.model.dotted().values() if not isinstance(value, float)])
    if shape not in _HEAD_SHARES:
        model = sketch_model(config, dataset)
        _HEAD_SHARES[shape] = len(set(model.head_parameters())) / max(len(set(model.parameters())), 1)
    if _HEAD_SHARES[shape] == 0:
        return {"train.head_lr": f"{config.model.name} names no task head"}
    backbone_has_own_rate = config.backbone.frozen or config.train.backbone_lr is not None
    if backbone_has_own_rate and _HEAD_SHARES[shape] == 1:
        return {"train.lr": f"{config.model.name} trains only its head, at train.head_lr"}
    return {}
