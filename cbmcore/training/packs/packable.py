"""Which runs may be trained as one pack.

A pack runs one model's code for all its runs. That is right only for code that keeps no state but its parameters, and
never branches on a sample, on `step.draw`, or on a setting that differs. No test of one step can show that, so each
model here is proven by a test of whole trainings. A subclass, an extra loss term or any other model trains alone.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from cbmcore.built_in import MODELS
from cbmcore.config.train import START_FROM
from cbmcore.models.baselines.cem import Cem
from cbmcore.models.baselines.hard import Hard
from cbmcore.models.baselines.hybrid import Hybrid
from cbmcore.models.baselines.vanilla import Vanilla
from cbmcore.models.cbm import Cbm
from cbmcore.models.evidence.model import Evidence
from cbmcore.models.matryoshka import Matryoshka
from cbmcore.models.minimal import MinimalCbm, MinimalMatryoshka
from cbmcore.models.probe import Probe
from cbmcore.models.protocol import ConceptModel

_OF_OPTIMISER = ("lr", "head_lr", "momentum", "weight_decay", "step_factor", "clip_norm")
_OF_CBM = ("dropout", "concept_weight")
_OF_MINIMAL = (*_OF_CBM, "ib_weight", "prototype_scale")

PACKING_MODELS: dict[type[ConceptModel], tuple[str, ...]] = {
    Cbm: _OF_CBM,
    Matryoshka: (*_OF_CBM, "level_weights"),
    MinimalCbm: _OF_MINIMAL,
    MinimalMatryoshka: (*_OF_MINIMAL, "level_weights"),
    Evidence: (*_OF_CBM, "hidden_dropout", "correction_weight"),
    Cem: (*_OF_CBM, "random_interventions"),
    Hard: _OF_CBM,
    Hybrid: _OF_CBM,
    Probe: ("dropout",),
    Vanilla: ("dropout",),
}
"""Each model that packs, with the `model.*` keys in which the runs of a pack may differ."""


def pack_key(config: Mapping[str, Any]) -> Hashable | None:
    """What the runs of one pack have in common, given a resolved config's dotted keys. None if it trains alone."""
    of_model = PACKING_MODELS.get(MODELS[config["model.name"]])
    is_plain = config["backbone.frozen"] and config["train.accumulation"] == 1 and not config["model.extra_loss"]
    if of_model is None or not is_plain or config.get("model.level_sampling") == "random" or config[START_FROM]:
        return None
    may_differ = {f"model.{key}" for key in of_model} | {f"train.{key}" for key in _OF_OPTIMISER}
    return tuple((key, repr(value)) for key, value in config.items() if key not in may_differ)
