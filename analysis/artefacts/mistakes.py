"""Some of each arm's wrong test samples."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd

from analysis.artefacts.kinds import Artefact, Gallery, Mistake
from analysis.stats.comparison import Comparison

_MOST_CONCEPTS = 6


def artefacts(c: Comparison) -> Iterator[Artefact]:
    by_arm = {}
    for variant in c.best_per_arm:
        rows = c.results.read("mistakes", c.runs_with(variant, "mistakes")[:1])
        if len(rows):
            by_arm[variant.label] = [_mistake(row) for row in rows.astype(object).to_dict("records")]
    if by_arm:
        caption = (
            "Wrong test samples of each arm's first seed, drawn at random. The mending corrections are chosen one by "
            "one, with knowledge of the label."
        )
        yield Gallery("mistakes", "Some mistakes", caption, by_arm)


def _mistake(row: dict[str, Any]) -> Mistake:
    wrong = mend = ""
    if not pd.isna(row["wrong"]):
        concepts = [f"{own['concept']} is {own['truth']}, not {own['predicted']}" for own in json.loads(row["wrong"])]
        more = [f"and {len(concepts) - _MOST_CONCEPTS} more"] if len(concepts) > _MOST_CONCEPTS else []
        wrong = "; ".join(concepts[:_MOST_CONCEPTS] + more) or "none"
        match json.loads(row["mended_by"]):
            case None:
                mend = "not even correcting every concept"
            case "all":
                mend = "correcting every concept"
            case names:
                mend = f"correcting {', '.join(names)}"
    text = f"Sample {row['sample']}" if pd.isna(row["text"]) else row["text"]
    image = row["image"] if isinstance(row["image"], bytes) else b""
    return Mistake(text, image, row["target"], row["predicted"], wrong, mend)
