"""Bringing a weights file, a checkpoint or an export from its format version to the latest."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cbmcore.models.encoders.sentence_modules import pooling_spec

Json = dict[str, Any]
FORMAT_VERSION = 4


def _from_version_1(blueprint: Json) -> Json:
    """Version 2 added Hugging Face encoders, and the names of the input columns."""
    return {"encoder": None, "input_names": []} | blueprint


def _from_version_2(blueprint: Json) -> Json:
    """Version 3 has images that aren't square, a window for deep pixels, the pages of a TIFF file, a table's decimal
    mark, empty features, and a CLIP model's phrases. It pools text with the modules of sentence-transformers. An export
    has an operating point, a calibration, a policy of single questions, its test scores, and any CLIP tower."""
    preprocessing = blueprint["preprocessing"]
    encoder = blueprint["encoder"]
    if preprocessing:
        kept = {name: preprocessing[name] for name in ("crop", "interpolation", "mean", "std")}
        shapes = {"size": [preprocessing["size"]] * 2, "resized": [preprocessing["stored"]] * 2}
        preprocessing = kept | shapes | {"fit": "stretch" if preprocessing.get("squash") else "crop"}
        preprocessing["decoding"] = {"window": [0, 2**16], "reads_pages": False}
    if encoder and encoder["reads"] == "text" and encoder["pooling"] != "tower":
        mode = {"first": "cls", "last": "lasttoken"}.get(encoder["pooling"], encoder["pooling"])
        encoder = encoder | {"pooling": "modules", "modules": [pooling_spec(mode)]}
    decimal = blueprint.get("provenance", {}).get("config", {}).get("data.decimal", "auto")
    return blueprint | {
        "preprocessing": preprocessing,
        "encoder": encoder,
        "decimal": decimal,
        "gaps": [],
        "side_names": [],
        "clip": None,
        "operating_point": None,
        "calibration": None,
        "interview": None,
        "test_scores": {},
    }


def _from_version_3(blueprint: Json) -> Json:
    """Version 4 lets an export weigh a person's answers. An earlier one takes them as facts. It also stores how
    the training table was read, has a decision rule for each head, and reads some DICOM and TIFF files otherwise."""
    preprocessing = blueprint["preprocessing"]
    if preprocessing:
        decoding = preprocessing["decoding"] | {"refuses_misread_files": True}
        preprocessing = preprocessing | {"decoding": decoding}
    point = blueprint.get("operating_point")
    calibration = blueprint.get("calibration")
    return (
        blueprint
        | {"answers": None, "preprocessing": preprocessing, "reading": _reading_of(blueprint), "standardised_width": 0}
        | {"split_sizes": None, "not_learnt": [], "test_intervals": {}, "test_subgroups": [], "warnings": []}
        | upgraded_decisions(point, calibration, blueprint["target"]["values"])
    )


def upgraded_decisions(point: Json | None, calibration: Json | None, classes: Sequence[str]) -> Json:
    """Version 3 had one set of offsets, and one threshold on the heads' own log odds. Return the same answers and
    probabilities in today's form."""
    if calibration is None:
        return {"operating_point": None, "calibration": None}
    temperatures = calibration["temperatures"]
    offsets = calibration["offsets"]
    if not point:
        by_head = dict.fromkeys(temperatures, offsets)
        return {"operating_point": None, "calibration": {"temperatures": temperatures, "offsets": by_head}}
    positive = classes.index(point["positive"])
    heads = {}
    for head, temperature in temperatures.items():
        line = {"slope": 1 / temperature, "intercept": offsets[positive] - offsets[1 - positive]}
        threshold = line["slope"] * point["log_odds"] + line["intercept"]
        heads[head] = line | {f"corrected_{name}": value for name, value in line.items()} | {"threshold": threshold}
    return {
        "operating_point": {"positive": point["positive"], "heads": heads, "sets_stops": False},
        "calibration": None,
    }


def _reading_of(blueprint: Json) -> Json:
    """Earlier versions knew only the names of the inputs, such as `age`, `colour=red` and `embedding[3]`."""
    if blueprint["encoder"] and not blueprint["preprocessing"]:
        return {"text": blueprint["input_names"][0]} if blueprint["input_names"] else {}
    features: dict[str, Json] = {}
    for name in blueprint["input_names"]:
        column, is_word, word = name.partition("=")
        if is_word:
            features.setdefault(column, {"categories": []})["categories"].append(word)
        else:
            features[re.sub(r"\[\d+\]$", "", name)] = {}
    return {"features": features}


_UPGRADES: dict[int, Callable[[Json], Json]] = {1: _from_version_1, 2: _from_version_2, 3: _from_version_3}


def upgraded(blueprint: Json, version: int) -> Json:
    for step in range(version, FORMAT_VERSION):
        blueprint = _UPGRADES[step](blueprint)
    return blueprint


def upgraded_tensors(tensors: dict[str, Tensor], blueprint: Json, version: int) -> dict[str, Tensor]:
    """Up to version 3, `evidence` padded every concept to the widest. Drop that padding, also from a checkpoint."""
    if version > 3 or blueprint["model"]["model.name"] != "evidence":
        return tensors
    bins = blueprint["model"]["model.bins"]
    sizes = [bins if c["kind"] == "continuous" else max(len(c["values"]), 2) for c in blueprint["concepts"]]
    is_value = (torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]).flatten()
    is_output = F.pad(is_value, (0, len(blueprint["target"]["values"])), value=True)
    last_layer = 4 if blueprint["model"]["model.encoder_hidden"] else 1
    # The optimiser numbers the table first, and the last layer's weight and bias last.
    last = max((int(name.split(".")[1]) for name in tensors if name.startswith("optimiser.")), default=0)

    def unpadded(name: str, tensor: Tensor) -> Tensor:
        if name.endswith(".step"):
            return tensor
        if re.search(r"model\.(table|centres)$|^optimiser\.0\.", name):
            return tensor.flatten(0, 1)[is_value]
        if re.search(rf"model\.encoder\.{last_layer}\.|^optimiser\.({last - 1}|{last})\.", name):
            return tensor[is_output]
        if name.endswith("model.edges"):
            return F.pad(tensor, (0, bins), value=torch.inf)[:, : bins - 1]
        return tensor

    return {name: unpadded(name, tensor) for name, tensor in tensors.items()}
