"""A study's comparisons on versions of one dataset, such as a grid over `data.train_fraction`, as one section."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from analysis.stats.comparison import Comparison, comparisons
from analysis.stats.variants import Variant, describe
from cbmcore.store.best_run import alteration, planned_order
from cbmcore.store.results import StoredResults
from cbmcore.store.standing import Standing


@dataclass(frozen=True)
class Placed:
    """A variant with the comparison that holds it. Only variants of one comparison are on the same data."""

    comparison: Comparison
    variant: Variant

    @property
    def test_sets(self) -> frozenset[str]:
        runs = self.comparison.runs
        return frozenset(runs.test_set[runs.run_id.isin(self.variant.run_ids)])


@dataclass(frozen=True)
class Section:
    """One study's part of the report: its comparisons on versions of one dataset."""

    comparisons: list[Comparison]
    """The first is on the least altered data. Most tables show only that."""

    @property
    def main(self) -> Comparison:
        return self.comparisons[0]

    @cached_property
    def placed(self) -> list[Placed]:
        return [
            Placed(comparison, variant)
            for comparison in self.comparisons
            for variant in comparison.variants
            if not variant.is_chosen_by_fold
        ]

    @cached_property
    def data_keys(self) -> list[str]:
        """The `data.*` keys that differ between its comparisons."""
        keys = _differing([placed.variant for placed in self.placed]) if len(self.comparisons) > 1 else []
        return [key for key in keys if key.startswith("data.")]

    def label(self, variant: Variant, without: tuple[str, ...] = (), name: str | None = None) -> str:
        """Its arm or `name`, and the keys that tell it from the arm's other configs in the whole section."""
        if variant.is_chosen_by_fold:
            return variant.label
        siblings = [placed.variant for placed in self.placed if placed.variant.arm == variant.arm]
        searched = {key for sibling in siblings for key in json.loads(sibling.row["searched"])}
        keys = [key for key in _differing(siblings) if key not in (*searched, *without)]
        settings = describe(variant.row, keys)
        return (name or variant.arm) + (f" ({settings})" if settings else "")

    def series(self, key: str) -> dict[str, dict[Any, Placed]]:
        """Group the variants by label, and then by their value of a key.

        Of a search's several winners, the best on validation stands.
        """
        found: dict[str, dict[Any, Placed]] = defaultdict(dict)
        for comparison in self.comparisons:
            for variant in comparison.ranked:
                if variant.is_current and not variant.is_chosen_by_fold:
                    found[self.label(variant, (key,))].setdefault(variant.config.get(key), Placed(comparison, variant))
        order = dict.fromkeys(self.label(placed.variant, (key,)) for placed in self.placed)
        return {label: found[label] for label in order if label in found}


def _differing(variants: list[Variant]) -> list[str]:
    keys = dict.fromkeys(key for variant in variants for key in variant.config)
    return [key for key in keys if len({str(variant.config.get(key)) for variant in variants}) > 1]


def sections(results: StoredResults) -> list[Section]:
    """Group the comparisons that are one study's, on one dataset, and differ in their `data.*` keys."""
    groups: dict[object, list[Comparison]] = defaultdict(list)
    for comparison in comparisons(results):
        is_planned = (comparison.runs.standing != Standing.RETIRED).any()
        groups[
            (comparison.study, comparison.dataset, str(comparison.first["data_path"]), comparison.is_classification)
            if is_planned
            else comparison
        ].append(comparison)
    order = planned_order(results)

    def rank(comparison: Comparison) -> tuple[float, ...]:
        return (
            not comparison.variants,
            alteration(comparison.first),
            min(order.get(run_id, len(order)) for run_id in comparison.runs.run_id),
        )

    found = []
    for group in groups.values():
        settings = {
            str([item for item in comparison.first.items() if item[0].startswith("data.")]) for comparison in group
        }
        found += (
            [Section(sorted(group, key=rank))]
            if len(settings) == len(group)
            else [Section([comparison]) for comparison in group]
        )
    return found
