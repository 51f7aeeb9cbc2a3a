"""Some of each arm's wrong test samples."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from analysis.render.artefact import Artefact, Gallery, Mistake
from analysis.stats.comparison import Comparison
from cbmcore.store.privacy import is_path

_MOST_CONCEPTS = 6


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    by_arm = {}
    for variant in comparison.plotted_arms:
        run_ids = comparison.runs_with(variant, "mistakes")[:1]
        rows = comparison.results.read("mistakes", run_ids)
        if len(rows):
            if comparison.results.fetch_samples:
                rows = comparison.results.fetch_samples(run_ids[0], rows)
            with_input = comparison.results.shows_samples or variant.row["public_data"] is True
            by_arm[variant.label] = [_mistake(row, with_input) for row in rows.astype(object).to_dict("records")]
    if by_arm:
        caption = (
            "Wrong test samples of each arm's first seed, drawn at random. The corrections that fix one are chosen "
            "one by one, with knowledge of the label, and may only confirm a concept of which the model was unsure. "
            "Your own images and texts are shown only with --samples, which also maps the first wrong concept."
        )
        yield Gallery("mistakes", "Some mistakes", caption, by_arm)


def _mistake(row: dict[str, Any], with_input: bool) -> Mistake:
    wrong = ""
    mend = ""
    if not pd.isna(row["wrong"]):
        concepts = [
            f"{found['concept']}: predicted {found['predicted']}; the label says {found['truth']}"
            for found in json.loads(row["wrong"])
        ]
        more = [f"and {len(concepts) - _MOST_CONCEPTS} more"] if len(concepts) > _MOST_CONCEPTS else []
        wrong = ". ".join(concepts[:_MOST_CONCEPTS] + more) or "none"
        match json.loads(row["mended_by"]):
            case None:
                mend = "No correction fixes it"
            case "all":
                mend = "Correcting every concept fixes it"
            case names:
                mend = f"Correcting {', '.join(names)} fixes it"
    place = f"Sample {row['sample']}, counted from 0" if pd.isna(row["line"]) else f"Row {row['line']:.0f} of the table"
    text = row["text"] if with_input and not pd.isna(row["text"]) else ""
    image = _without_metadata(row["image"]) if with_input and isinstance(row["image"], bytes) else b""
    if image and is_path(text):
        text = Path(text).name
    return Mistake(place, text, image, row["target"], row["predicted"], wrong, mend, *_map(row))


def _map(row: dict[str, Any]) -> tuple[bytes, str]:
    if not isinstance(row.get("mapped"), str):
        return b"", ""
    if not isinstance(row["map"], bytes):
        return b"", f"{row['mapped']} has no clear place."
    return row["map"], f"The second picture shows where it sees {row['mapped']}."


def _without_metadata(jpeg: bytes) -> bytes:
    image = Image.open(io.BytesIO(jpeg))
    image.info.clear()
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality="keep")
    return buffer.getvalue()
