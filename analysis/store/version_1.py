"""Reading format version 1, whose rows said nothing of their metrics and whose stores kept no record of the study."""

import json
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any

from analysis.store.folder import Folder
from analysis.store.metric_specs import Specs, StoredMetric, StoredPolicy, decode_specs, encode_specs

STATUS_KEY = "version_1"
_BUILT_IN_PARTS = (
    "levels", "calibration", "urr", "cka", "disentanglement", "ois",
    "stopping_rule", "ordering", "decision_map", "latent_density",
)  # fmt: skip
_WITH_PLAIN_NORM_LAYERS = ("resnet18", "resnet20", "resnet34", "resnet50", "vit_", "small_cnn", "two_conv", "mlp")


@cache
def built_in_specs() -> Specs:
    return decode_specs((files("analysis.store") / "version_1_metrics.json").read_text())


def added_columns(row: dict[str, Any], metrics: Iterable[str]) -> dict[str, str]:
    """The columns that version 2 added to a run's row, from the row and the names in its `metrics` table."""
    parts = list(json.loads(row["evaluated"] or "{}"))
    own_parts = [part for part in parts if part not in _BUILT_IN_PARTS and not part.startswith("policy:")]
    objectives = [label.removeprefix("min:").removeprefix("max:") for label in row["objective_name"].split(",")]
    specs = {name: _spec(name, own_parts) for name in {*metrics, *objectives}}
    validated = {"levels", *(specs[name].part for name in objectives)}
    unmet = ["concepts"] if row["not_applicable"] else []
    if row["model.name"] in ("label_free", "sparse"):
        unmet.append("concept_codes")
    return {
        "metric_specs": encode_specs(specs),
        "validated": json.dumps([part for part in parts if part in validated]),
        "scored": "[]",
        "unmet_needs": json.dumps(unmet),
    }


def training_version(row: dict[str, Any]) -> int:
    """0, which is outdated, if sharing batch statistics between GPUs may have removed its backbone's activations."""
    on_several_gpus = (row.get("workers") or 0) > 1 and not row["hardware"].endswith(" CPU")
    if on_several_gpus and not row["backbone.frozen"] and not row["backbone.name"].startswith(_WITH_PLAIN_NORM_LAYERS):
        return 0
    return 1


def _spec(name: str, own_parts: list[str]) -> StoredMetric:
    if name in built_in_specs() and name not in own_parts:
        return built_in_specs()[name]
    area, _, label = name.partition("@")
    if area == "correction_auc":
        order, *options = label.split(":")
        error = next((float(option.removeprefix("error=")) for option in options if option != "group"), 0.0)
        policy = StoredPolicy(label, order, "group" in options, error, is_oracle=order == "oracle")
        return StoredMetric(name, f"policy:{label}", "fraction", needs=("concepts",), policy=policy)
    # A user's metrics all had the key of one file, so they go out of date together, whichever gave this value.
    part = name if name in own_parts or not own_parts else own_parts[0]
    return StoredMetric(name, part, built_in=False)


def last_status(folder: Folder) -> dict[str, Any]:
    """What the last version 1 sweep here had left to do, and the keys of the user's code. Empty if there was none."""
    status = folder.status() or {}
    status = status.get(STATUS_KEY, status)
    return status if "left" in status else {}
