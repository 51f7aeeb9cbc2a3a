"""Bringing the blueprint in a weights file or an export from its format version to the latest."""

from collections.abc import Callable
from typing import Any

from cbmcore.models.parts.sentence_modules import pooling_spec

Json = dict[str, Any]
FORMAT_VERSION = 3


def _from_version_1(blueprint: Json) -> Json:
    """Version 2 added Hugging Face encoders, and the names of the input columns."""
    return {"encoder": None, "input_names": []} | blueprint


def _from_version_2(blueprint: Json) -> Json:
    """Version 3 has images that aren't square, a window for deep pixels, the pages of a TIFF file, a table's decimal
    mark, empty features, and a CLIP model's phrases. It pools text with the modules of sentence-transformers. An export
    has an operating point, a calibration, a policy of single questions, its test scores, and any CLIP tower."""
    preprocessing, encoder = blueprint["preprocessing"], blueprint["encoder"]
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


_UPGRADES: dict[int, Callable[[Json], Json]] = {1: _from_version_1, 2: _from_version_2}


def upgraded(blueprint: Json, version: int) -> Json:
    for step in range(version, FORMAT_VERSION):
        blueprint = _UPGRADES[step](blueprint)
    return blueprint
