"""The papers' published figures, and how a comparison's protocol differs from theirs."""

from collections import defaultdict
from functools import cache
from importlib.resources import files

import pandas as pd

from analysis.stats.comparison import Comparison
from analysis.stats.recipes import RECIPES, data_departures, standing_departures, training_departures
from analysis.stats.variants import Variant

_MOST_SENTENCES = 12
_STANDS_IN_FOR = {"toy_shapes": "shapes3d"}


@cache
def _read(name: str) -> pd.DataFrame:
    with (files("analysis") / "published" / name).open("rb") as file:
        return pd.read_csv(file, keep_default_na=False, dtype=str)


@cache
def _figures() -> dict[tuple[str, ...], str]:
    rows = _read("figures.csv").itertuples()
    return {(r.paper, r.dataset, r.variant, r.metric, r.level): r.value + (f" ± {r.sd}" if r.sd else "") for r in rows}


def published_ranking(dataset: str) -> pd.DataFrame:
    rows = _read("rankings.csv")
    return rows[rows.dataset == dataset].astype({"rank": int, "score": float, "relevance": float})


def published(
    paper: str, comparison: Comparison, variant: Variant | None, metric: str, level: int | None = None
) -> str:
    """The paper's figure for the nearest thing to this variant, or an empty string."""
    dataset = _STANDS_IN_FOR.get(comparison.dataset, comparison.dataset)
    return _figures().get((paper, dataset, _papers_name(variant) if variant else "", metric, str(level or "")), "")


def _papers_name(variant: Variant) -> str:
    config = variant.config
    marks = [
        f"{config['model.ib_weight']:g}" if "model.ib_weight" in config else "",
        "shared" if config.get("model.shared_head") else "",
        "random" if config.get("model.level_sampling") == "random" else "",
        "" if config["train.mode"] == "joint" else config["train.mode"],
        "" if config["model.order"] == "mrmr" else "another order",
    ]
    return " ".join(filter(None, [variant.model, *marks]))


def protocol_note(paper: str, comparison: Comparison, trained: bool = True) -> str:
    """Say how a comparison departs from a paper's protocol, for the caption of a table with a published column."""
    if comparison.dataset in _STANDS_IN_FOR:
        return (
            f"Published figures are for other data ({_STANDS_IN_FOR[comparison.dataset]}) and show only the pattern "
            "to expect."
        )
    recipe = RECIPES[paper, comparison.dataset]
    dataset = comparison.dataset
    names = {name for source, data, name, _, _ in _figures() if (source, data) == (paper, dataset)}
    variants = [variant for variant in comparison.variants if _papers_name(variant) in names] or comparison.variants
    avoidable = False
    departures = {}
    for variant in variants:
        found = [*data_departures(recipe, variant), *(training_departures(paper, recipe, variant) if trained else ())]
        avoidable |= bool(found)
        departures[variant.label] = found + list(standing_departures(paper, dataset, variant) if trained else ())

    sentences = [
        "This is no reproduction of the published figures." if avoidable else "Published figures are the paper's."
    ]
    if paper == "matryoshka" and trained:
        sentences.append("The paper gives no training settings, so ours are held against those of Koh et al.")
    labels_of: dict[str, list[str]] = defaultdict(list)
    for label, found in departures.items():
        for departure in found:
            labels_of[departure].append(label)
    by_labels: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for departure, labels in labels_of.items():
        by_labels[tuple(labels)].append(departure)
    for sharing, listed in sorted(by_labels.items(), key=lambda item: -len(item[0]))[:_MOST_SENTENCES]:
        who = "We used" if len(sharing) == len(departures) else f"For {', '.join(sharing)} we used"
        sentences.append(f"{who} {'; '.join(listed)}.")
    if len(by_labels) > _MOST_SENTENCES:
        sentences.append("Further rows have departures of their own: runs.csv has each run's config.")
    return " ".join(sentences)
