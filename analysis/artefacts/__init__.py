"""Every table and figure. Each module yields those of its artefacts that a comparison's results support."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count

import pandas as pd
from matplotlib.figure import Figure

from analysis.artefacts import (
    ablations,
    best,
    breakdowns,
    concepts,
    corrections,
    data_ablations,
    first_screen,
    mistakes,
    operating_point,
    questions,
    search,
    subgroups,
    test_sets,
    training,
)
from analysis.papers import across, efficiency, leakage, levels, ordering, pictures
from analysis.render.artefact import Artefact, Plot, Table
from analysis.render.formats import numeric
from analysis.stats.answer import answer_of
from analysis.stats.comparison import Comparison
from analysis.stats.sections import Section, sections
from cbmcore.store.results import StoredResults

_CHAPTERS = {
    "Models": [best, levels],
    "Further test sets": [test_sets],
    "Operating point": [operating_point],
    "Classes and subgroups": [subgroups, breakdowns],
    "Concepts": [concepts],
    "Corrections": [questions, corrections],
    "Mistakes": [mistakes],
    "Intervention efficiency": [efficiency],
    "Leakage": [leakage, pictures],
    "Ablations": [ablations],
    "Training": [training],
    "Search": [search],
    "Concept order": [ordering],
}
FIRST_SCREEN = "The answer"
_PAPERS = {
    "Matryoshka": (
        "decay_per_concept", "matryoshka_figure_5", "error_bound", "ordering_stability",
        "ordering_against_weights",
    ),
    "Minimal": (
        "minimal_table_5", "minimal_table_6", "minimal_table_7", "minimal_figure_4", "minimal_figure_5",
        "minimal_figure_10",
    ),
}  # fmt: skip
"""The artefacts that only serve each paper's questions."""


def chapters(section: Section) -> dict[str, list[Artefact]]:
    comparison = section.main
    answer = answer_of(comparison)
    if answer is None:
        built = {"Search": list(search.artefacts(comparison))}
    else:
        built = {FIRST_SCREEN: list(filter(None, [first_screen.scores(answer), first_screen.curves(answer)]))}
        built["Data ablations"] = list(data_ablations.artefacts(section))
        for title, modules in _CHAPTERS.items():
            built[title] = [artefact for module in modules for artefact in module.artefacts(comparison)]
    return {title: artefacts for title, artefacts in built.items() if artefacts}


def as_reported(artefacts: list[Artefact], papers: Collection[str]) -> Iterator[Artefact]:
    """Leave out the artefacts that serve only other papers than these, and the tables that apply to no run."""
    for artefact in artefacts:
        others = _PAPERS.keys() - papers
        if any(artefact.key in _PAPERS[paper] for paper in others) or (
            isinstance(artefact, Table) and artefact.is_empty
        ):
            continue
        for paper in others:
            artefact = replace(artefact, title=re.sub(rf" \({paper} [^()]*\)$", "", artefact.title))
        yield artefact


def named(results: StoredResults) -> dict[str, Section]:
    """Name each section by its study, and by the data's fingerprint too where a study has run on several datasets."""
    found = sections(results)
    counts = Counter(section.main.study for section in found)

    def name(comparison: Comparison) -> str:
        return re.sub(r"[^\w-]", "_", comparison.study) + (
            f"-{comparison.data_id[:6]}" if counts[comparison.study] > 1 else ""
        )

    by_name: dict[str, Section] = {}
    for section in found:  # Names that differ only in their punctuation or letter case would share a folder.
        taken = set(map(str.casefold, by_name))
        wanted = name(section.main)
        candidates = (wanted if number == 1 else f"{wanted}-{number}" for number in count(1))
        by_name[next(candidate for candidate in candidates if candidate.casefold() not in taken)] = section
    return by_name


def across_datasets(found: dict[str, Section]) -> list[Artefact]:
    return list(across.artefacts({name: section.main for name, section in found.items()}))


def _all(results: StoredResults) -> list[tuple[str, Artefact]]:
    found = named(results)
    by_study = [(name, a) for name, section in found.items() for chapter in chapters(section).values() for a in chapter]
    return [(f"{name}/{a.key}", a) for name, a in [*by_study, *((across.NAME, a) for a in across_datasets(found))]]


def tables(results: StoredResults) -> dict[str, pd.DataFrame]:
    """The report's tables by `STUDY/KEY`, with numbers as numbers.

    Args:
        results: From `load` or `Study.run`.

    Examples:
        >>> best = analysis.tables(analysis.load("results/example"))["example/best"]
        >>> best["Model"].tolist(), best["Accuracy (%) n"].tolist()
        (['cbm', 'matryoshka'], [2, 2])
    """
    return {name: numeric(artefact.cells) for name, artefact in _all(results) if isinstance(artefact, Table)}


def figures(results: StoredResults) -> dict[str, Figure]:
    """The report's plots by `STUDY/KEY`, as matplotlib figures.

    Args:
        results: From `load` or `Study.run`.

    Examples:
        >>> figure = analysis.figures(analysis.load("results/example"))["example/budget"]
        >>> figure.savefig("budget.pdf")
    """
    return {name: artefact.figure() for name, artefact in _all(results) if isinstance(artefact, Plot)}
