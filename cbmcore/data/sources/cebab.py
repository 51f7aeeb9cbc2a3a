"""CEBaB: restaurant reviews, their stars, and what each says of food, ambiance, service and noise."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.files import locate
from cbmcore.data.ratings import Ratings
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.data.sources.download import download
from cbmcore.data.tables.description import read_description
from cbmcore.runtime.arrays import Array

URL = "https://raw.githubusercontent.com/CEBaBing/CEBaB/gh-pages/CEBaB-v1.1.zip"
MD5 = "32870e9587058eb2f48dc57fe24dde29"
_WORKERS = 5
_DESCRIPTION = Path(__file__).parent / "descriptions" / "cebab.yaml"


@register_dataset("cebab")
class Cebab(DataSource):
    """The dataset `cebab`: reviews with one to five stars, and four concepts."""

    def origin(self) -> str:
        return "CEBaB 1.1 (Abraham et al., 2022; CC BY 4.0), with its inclusive training set."

    def read(self, path: Path | None) -> Dataset:
        from cbmcore.data.tables.formats.containers import chunks
        from cbmcore.data.tables.reader import read_dataset

        path = path or download("cebab", URL, MD5)
        found = (
            path if path.is_file() else locate(path, "CEBaB-v1.1.zip", "CEBaB-v1.1/dev.json", "dev.json", source=URL)
        )
        root = found / "CEBaB-v1.1" if found.suffix == ".zip" else found.parent
        description = read_description(_DESCRIPTION)
        dataset = read_dataset(description, root)

        reviews = [row for file in description.table.values() for row in json.loads(b"".join(chunks(root / file)))]
        reviews = [review for review in reviews if review["review_majority"] in dataset.target.values]
        concepts = [_answers(reviews, f"{c.name}_aspect_validation_workers", c) for c in dataset.concepts]
        ratings = Ratings(np.stack(concepts, 2), _answers(reviews, "review_workers", dataset.target))
        return replace(dataset, ratings=ratings)


def _answers(reviews: list[dict[str, Any]], field: str, variable: Variable) -> Array:
    """[N, 5] each worker's answer, from a field that maps workers to answers or is empty."""
    answers = np.full((len(reviews), _WORKERS), np.nan, np.float32)
    codes = {value: code for code, value in enumerate(variable.values)}
    for row, review in enumerate(reviews):
        given = list((review.get(field) or {}).values())[:_WORKERS]
        answers[row, : len(given)] = [codes.get(answer, np.nan) for answer in given]
    return answers
