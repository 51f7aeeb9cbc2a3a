"""Grouping a study's replicates into variants, one for each config of each arm, and naming those."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from analysis.stats.models import MODEL_COLOURS
from cbmcore.store.runs import decode_levels
from cbmcore.store.standing import Standing

_MARKS = {Standing.OUTDATED: " [outdated training]", Standing.RETIRED: " [left the study]"}


@dataclass(frozen=True, eq=False)
class Variant:
    """The finished replicates of one config, trained by one version. Only these are ever averaged."""

    label: str
    row: dict[str, Any]
    """One of its rows in `runs`."""
    run_ids: tuple[str, ...]
    is_chosen_by_fold: bool = False
    """If so, it holds each fold's run of the config that is best on that fold's own validation rows."""

    @property
    def arm(self) -> str:
        return self.row["arm"]

    @property
    def model(self) -> str:
        return self.row["model.name"]

    @property
    def no_concepts(self) -> str:
        """If it can't be corrected on the test split, why."""
        is_unknown = self.row["known_concepts"] == 0
        return self.row["not_applicable"] or ("no concept of a test sample is known" if is_unknown else "")

    @property
    def is_current(self) -> bool:
        return self.row["standing"] not in _MARKS

    @cached_property
    def unmet_needs(self) -> set[str]:
        return set(json.loads(self.row["unmet_needs"]))

    @cached_property
    def levels(self) -> list[int]:
        return list(decode_levels(self.row["levels"]))

    @cached_property
    def geometric_levels(self) -> list[int]:
        return list(decode_levels(self.row["geometric_levels"]))

    @cached_property
    def score_levels(self) -> list[int]:
        """The levels that its `score` averages. Empty if the store doesn't say."""
        return [] if pd.isna(self.row["score_levels"]) else json.loads(self.row["score_levels"])

    @cached_property
    def config(self) -> dict[str, Any]:
        return {key: value for key, value in self.row.items() if _is_config_key(key) and not pd.isna(value)}

    @property
    def chosen(self) -> str:
        """The values that its search settled on."""
        if self.is_chosen_by_fold:
            return "each fold has its own"
        text = describe(self.row, json.loads(self.row["searched"]))
        return f"{text} for the first seed; each has its own search" if text and self.is_pooled else text

    @property
    def is_pooled(self) -> bool:
        """Whether each of its seeds has data of its own."""
        return not pd.isna(self.row["pooled_config"])


def _is_config_key(column: str) -> bool:
    return "." in column and column not in ("data.draw", "data.test_sets")


def describe(row: dict[str, Any], keys: list[str]) -> str:
    """Write some keys of a config for people, as in `dropout=0.1, backbone=resnet18`. Inert ones are left out."""
    varied = [key for key in keys if key not in not_varied(row.get("not_varied"))]
    return ", ".join(f"{key.removesuffix('.name').split('.')[-1]}={_shown(row[key])}" for key in varied)


def not_varied(column: Any) -> list[str]:
    """Decode a run's `not_varied`: the keys that its arm varies, but that say nothing about this run."""
    return [] if pd.isna(column) else json.loads(column)


def _shown(value: Any) -> str:
    if pd.isna(value):
        return "unset"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def variants_of(replicates: pd.DataFrame) -> list[Variant]:
    """Group replicates into named variants, in the order in which tables list them."""
    groups: dict[tuple[str, str, int], list[dict[str, Any]]] = defaultdict(list)
    for row in replicates.sort_values("seed").astype(object).to_dict("records"):
        config = row["config_id"] if pd.isna(row["pooled_config"]) else row["pooled_config"]
        groups[row["arm"], config, row["training_version"]].append(row)

    # A config that is still in the study isn't marked just because some of its seeds have left.
    alike: dict[tuple[str, str], list[Variant]] = defaultdict(list)
    for rows in groups.values():
        first = min(rows, key=lambda row: row["standing"] == Standing.RETIRED)
        mark = _MARKS.get(first["standing"], "")
        alike[first["arm"], mark].append(Variant("", first, tuple(row["run_id"] for row in rows)))

    by_arm: dict[str, list[list[Variant]]] = defaultdict(list)
    for (arm, _), variants in alike.items():
        by_arm[arm].append(variants)
    named = []
    for arm, sets in by_arm.items():
        keys = _keys_that_tell_apart([[variant.row for variant in variants] for variants in sets])
        for variant in (variant for variants in sets for variant in variants):
            settings = describe(variant.row, keys)
            label = f"{arm} ({settings})" if settings else arm
            named.append(Variant(label + _MARKS.get(variant.row["standing"], ""), variant.row, variant.run_ids))
    return sorted(named, key=_place)


def _keys_that_tell_apart(sets: list[list[dict[str, Any]]]) -> list[str]:
    """The shortest of some natural lists of keys that gives each row of a set a label of its own."""
    rows = [row for alike in sets for row in alike]
    differing = [key for key in rows[0] if _is_config_key(key) and len({str(row[key]) for row in rows}) > 1]
    searched = {key for row in rows for key in json.loads(row["searched"])}
    options = [
        [key for key in differing if key not in searched],
        differing,
        [*differing, "config_id"],
        [*differing, "config_id", "training_version"],
    ]
    if len({row["preset"] for row in rows}) > 1:
        options = [["preset"], *(["preset", *keys] for keys in options)]

    def is_enough(keys: list[str]) -> bool:
        return all(max(Counter(describe(row, keys) for row in alike).values()) == 1 for alike in sets)

    return next(filter(is_enough, options))


def _place(variant: Variant) -> tuple[Any, ...]:
    """Order variants by model, then the arm named after the model, then by label with numbers in their own order."""
    pieces = re.split(r"(\d+\.?\d*)", variant.label)
    words = [float(piece) if i % 2 else piece for i, piece in enumerate(pieces)]
    model = [*MODEL_COLOURS, variant.model].index(variant.model)
    return model, variant.model, variant.arm != variant.model, words
