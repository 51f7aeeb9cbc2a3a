"""Every table and figure. Each module yields those of its artefacts that a comparison's results support."""

import re
from collections import Counter

import pandas as pd
from matplotlib.figure import Figure

from analysis.artefacts import (
    ablations,
    across,
    answer,
    breakdowns,
    corrections,
    efficiency,
    leakage,
    levels,
    ordering,
    pictures,
    search,
)
from analysis.artefacts.kinds import Artefact, Plot, Table
from analysis.render.formats import numeric
from analysis.stats.comparison import Comparison, comparisons
from analysis.store.results import Results

_CHAPTERS = {
    "The answer": [answer],
    "Accuracy": [levels],
    "By class, concept and nuisance": [breakdowns],
    "Corrections": [corrections],
    "Intervention efficiency": [efficiency],
    "Concepts and leakage": [leakage, pictures],
    "Ablations": [ablations],
    "Search": [search],
    "Concept order": [ordering],
}


def chapters(comparison: Comparison) -> dict[str, list[Artefact]]:
    usable = _CHAPTERS if comparison.variants else {"Search": [search]}
    built = {
        title: [artefact for module in modules for artefact in module.artefacts(comparison)]
        for title, modules in usable.items()
    }
    return {title: artefacts for title, artefacts in built.items() if artefacts}


def named(results: Results) -> dict[str, Comparison]:
    """By study name, followed by the data's fingerprint where a study has run on several."""
    found = comparisons(results)
    counts = Counter(c.study for c in found)
    return {re.sub(r"[^\w-]", "_", c.study) + (f"-{c.data_id[:6]}" if counts[c.study] > 1 else ""): c for c in found}


def _all(results: Results) -> list[tuple[str, Artefact]]:
    found = named(results)
    own = [(name, a) for name, c in found.items() for chapter in chapters(c).values() for a in chapter]
    return [(f"{name}/{a.key}", a) for name, a in [*own, *((across.NAME, a) for a in across.artefacts(found))]]


def tables(results: Results) -> dict[str, pd.DataFrame]:
    """The report's tables by `STUDY/KEY`, with numbers as numbers.

    Args:
        results: From `load` or `Study.run`.

    Example:
        >>> best = analysis.tables(analysis.load("results/example"))["example/best"]
        >>> best["Model"].tolist(), best["Accuracy (%) n"].tolist()
        (['cbm', 'matryoshka'], [2, 2])
    """
    return {name: numeric(artefact.cells) for name, artefact in _all(results) if isinstance(artefact, Table)}


def figures(results: Results) -> dict[str, Figure]:
    """The report's plots by `STUDY/KEY`, as matplotlib figures.

    Args:
        results: From `load` or `Study.run`.

    Example:
        >>> figure = analysis.figures(analysis.load("results/example"))["example/budget"]
        >>> figure.savefig("budget.pdf")
    """
    return {name: artefact.figure() for name, artefact in _all(results) if isinstance(artefact, Plot)}
