"""The papers' published figures, and how a comparison's protocol differs from theirs."""

import json
from functools import cache
from importlib.resources import files

import pandas as pd

from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant

# Per paper and dataset: classes, concepts (None where they vary with the seed), the backbone's name, and epochs.
_PROTOCOLS: dict[tuple[str, str], tuple[int, int | None, str, int | None]] = {
    ("matryoshka", "cub"): (200, 112, "inception_v3", None),
    ("matryoshka", "lad"): (230, 256, "inception_v3", None),
    ("matryoshka", "celeba"): (2, 40, "inception_v3", None),
    ("minimal", "mpi3d"): (6, 4, "resnet20", 50),
    ("minimal", "shapes3d"): (4, 2, "resnet20", 50),
    ("minimal", "cifar10"): (10, 64, "two_conv", 200),
    ("minimal", "cub"): (200, None, "inception_v3", 250),
    ("minimal", "awa2"): (50, 20, "resnet50", 120),
}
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
    name = ""
    if variant:
        config = variant.config
        marks = [
            f"{config['model.ib_weight']:g}" if "model.ib_weight" in config else "",
            "shared" if config.get("model.shared_head") else "",
            "random" if config.get("model.level_sampling") == "random" else "",
            "" if config["train.mode"] == "joint" else config["train.mode"],
            "" if config["model.order"] == "mrmr" else "another order",
        ]
        name = " ".join(filter(None, [variant.model, *marks]))
    dataset = _STANDS_IN_FOR.get(comparison.dataset, comparison.dataset)
    return _figures().get((paper, dataset, name, metric, str(level or "")), "")


def protocol_note(paper: str, comparison: Comparison, trained: bool = True) -> str:
    """For the caption of any table with a published column."""
    if comparison.dataset in _STANDS_IN_FOR:
        return (
            f"Published figures are for other data ({_STANDS_IN_FOR[comparison.dataset]}) and show only the pattern "
            "to expect."
        )
    classes, concepts, backbone, epochs = _PROTOCOLS[paper, comparison.dataset]
    configs = pd.DataFrame([variant.row for variant in comparison.variants])
    names = sorted({name.split(".")[0] for name in configs["backbone.name"]})
    data = {
        f"{configs.classes.max()} of {classes} classes": configs.classes.max() != classes,
        f"{configs.concepts.max()} concepts, not {concepts}": concepts not in (None, configs.concepts.max()),
        "a number of concept groups other than 12": concepts is None and (configs["data.keep_groups"] != 12).any(),
        "a partial copy of the data": any(
            "Partial" in note or "At most" in note for note in json.loads(comparison.first["data_notes"])
        ),
    }
    training = {
        f"{' or '.join(names)}, not {backbone}": names != [backbone],
        "a frozen backbone": configs["backbone.frozen"].any(),
        f"{configs['train.epochs'].min()} epochs, not {epochs}": epochs is not None
        and configs["train.epochs"].min() < epochs,
        "baselines as their own authors define them, not the paper's simplified ones": paper == "minimal"
        and configs["model.name"].isin(["cem", "arcbm", "scbm"]).any(),
    }
    if found := [text for text, differs in (data | training if trained else data).items() if differs]:
        return f"This is no reproduction of the published figures. We used {'; '.join(found)}."
    return "Published figures are the paper's. Our runs hold validation data out of training."
