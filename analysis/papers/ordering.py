"""The concept ranking, and how stable it is."""

from collections.abc import Iterator

from analysis.render.artefact import Artefact, table
from analysis.stats.agreement import prefix_iou
from analysis.stats.cells import Cell, Rounded
from analysis.stats.comparison import Comparison
from analysis.stats.papers import published_ranking

_PUBLISHED_AGREEMENT = {"Published Spearman": "0.934", "Published Kendall": "0.792"}
_NUMBERS = {"cub": " (Matryoshka Table 7)", "celeba": " (Matryoshka Table 8)", "lad": " (Matryoshka Table 9)"}


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    from scipy import stats

    by_mrmr = [variant for variant in comparison.detailed if variant.config["model.order"] == "mrmr"]
    if not by_mrmr:
        return
    ranking = comparison.rows("ranking", by_mrmr[0]).drop_duplicates("rank")
    if ranking.empty:
        return
    paper = published_ranking(comparison.dataset)
    published_rank = dict(zip(paper.concept, paper["rank"], strict=True))
    rows = [
        {"Rank": r.rank, "Concept": r.concept}
        | {name.capitalize(): Rounded(getattr(r, name), 4) for name in ("score", "relevance", "redundancy")}
        | {"Published rank": published_rank.get(r.concept, "")}
        for r in ranking.itertuples()
    ]
    caption = (
        "The concepts in the order of mRMR, measured on the training rows in nats. A score is the concept's relevance, "
        "its information about the target, minus its redundancy with the earlier ones."
    )
    if comparison.dataset == "cub":
        caption += " The paper's names are off by one; these are the true ones."
    yield table(
        comparison,
        "ranking",
        f"Concept ranking{_NUMBERS.get(comparison.dataset, '')}",
        caption,
        rows,
        "matryoshka",
        False,
    )

    on_cub = comparison.dataset == "cub"
    of_each_variant = (comparison.rows("resamples", variant, "ordering") for variant in comparison.detailed)
    resampled = next(filter(len, of_each_variant), None)
    if resampled is None:
        return
    if len(set(comparison.runs.data_fingerprint)) > 1:  # Each seed has its own rows and concepts.
        resampled = resampled[resampled.run_id == resampled.run_id.iloc[0]]
    orders = [group.concept.tolist() for _, group in resampled.groupby(["run_id", "resample"], observed=True)]
    seeds = [run.concept.tolist() for _, run in comparison.rows("ranking", by_mrmr[0]).groupby("run_id", observed=True)]
    rows = [
        {
            "Prefix": size,
            "IoU over seeds": Rounded(prefix_iou(seeds, size), 3) if len(seeds) > 1 else "one seed",
            "Published IoU": "1.00" if on_cub and 8 <= size <= 32 else "",
            "IoU": Rounded(prefix_iou(orders, size), 3),
        }
        for size in (4, 8, 16, 24, 32, 64)
        if size < len(ranking)
    ]
    if rows:
        caption = (
            "Mean intersection over union of mRMR's prefixes. The paper varies only the seed, which gives 1 on fixed "
            "data, since mRMR has no randomness. The last column asks what the paper doesn't: it is between "
            f"{len(orders)} bootstrap resamples of the training rows."
        )
        yield table(
            comparison,
            "ordering_stability",
            "Stability of the order (Matryoshka D.4)",
            caption,
            rows,
            "matryoshka",
            False,
        )

    rows = []
    for variant in by_mrmr:
        runs = comparison.rows("ranking", variant).dropna(subset="head_weight").groupby("run_id", observed=True)
        if runs.ngroups and variant.levels[-1] > 2 and not variant.no_concepts:
            tests = {"Spearman": stats.spearmanr, "Kendall": stats.kendalltau}
            cells = {
                name: Cell({i: test(-run["rank"], run.head_weight).statistic for i, run in runs}, 1, 3)
                for name, test in tests.items()
            }
            is_papers = on_cub and (variant.model, variant.config["train.mode"]) == ("cbm", "independent")
            rows.append({"Model": variant.label, **cells, **(_PUBLISHED_AGREEMENT if is_papers else {})})
    if rows:
        caption = "Rank correlation of the mRMR order with the order by Σ |W| in each model's full linear head."
        caption += " It depends strongly on the optimiser. The paper names none, and Koh et al. use SGD."
        yield table(
            comparison,
            "ordering_against_weights",
            "mRMR against head weights (Matryoshka D.4)",
            caption,
            rows,
            "matryoshka",
        )
