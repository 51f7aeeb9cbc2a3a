"""The Minimal CBM paper's tables and figures on leakage and alignment."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, by_variant, table
from analysis.render.plotting import GREY, colour, legend, new_panels, wrapped
from analysis.stats.agreement import correlation_over_seeds, rank_correlation, rank_correlation_interval
from analysis.stats.cells import Absent, Cell, Difference, Interval, Rounded, mark_winner
from analysis.stats.comparison import Comparison
from analysis.stats.papers import published
from analysis.stats.variants import Variant

ALIGNMENT = {"cka": "CKA", "disentanglement": "Disentanglement", "ois": "OIS"}
_GAMMA = "model.ib_weight"
_READ_BITS = ("hard", "arcbm", "scbm")
_LEAST_CONFIGS = 3
_LEAST_CAP = 5  # Percent. The probes' own noise is about a point.


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    def ours(metric: str) -> list[object]:
        return [comparison.cell(variant, metric) for variant in comparison.variants]

    # The paper's figures are for its split into concepts and nuisances.
    has_nuisances = any(comparison.spec(metric).part in ("urr", "urr_authors") for metric in comparison.metrics)

    def theirs(metric: str) -> list[str]:
        return [
            published("minimal", comparison, variant, metric) if has_nuisances else ""
            for variant in comparison.variants
        ]

    columns: dict[str, Sequence[object]]
    for metric, number, name in (("urr_task", 3, "task-related"), ("urr_unrelated", 4, "unrelated")):
        if metric in comparison.metrics or f"{metric}_authors" in comparison.metrics:
            yield _leakage(comparison, metric, number, name)
    families = comparison.families(_GAMMA)
    if "urr_task" in comparison.metrics and families:
        caption = (
            "Task-related leakage (URR) and the task's score against γ, the weight of the information bottleneck, on "
            "the test split. Bars are 95% intervals over seeds and test samples. Any band is that of the plain CBM."
        )
        yield Plot("urr_against_gamma", "Leakage against γ", caption, partial(_against_gamma, comparison, families))
        yield _correlation_with_gamma(comparison, families)

    if "concept_accuracy" in comparison.metrics:
        columns = {"Concept accuracy (%)": mark_winner(ours("concept_accuracy"))}
        names = {
            "concept_auroc": "AUROC",
            "concept_ece": "Calibration error",
            "concept_brier": "Brier score",
            "concept_rmse": "RMSE (standardised)",
        }
        columns |= {name: ours(metric) for metric, name in names.items() if metric in comparison.metrics}
        caption = (
            "Means over concepts, on the test split. Calibration error has 15 bins; the Brier score is summed over a "
            "concept's values."
        )
        yield table(
            comparison,
            "minimal_table_5",
            "Concept predictions (Minimal Table 5)",
            caption,
            by_variant(comparison, columns | {"Published": theirs("concept_accuracy")}),
            "minimal",
        )

    if has_nuisances:
        columns = {comparison.measure_name: ours(comparison.measure), "Published": theirs("accuracy")}
        caption = "On the test split."
        if "true_concept_score" in comparison.metrics:
            references = [comparison.cell(variant, "true_concept_score") for variant in comparison.variants]
            columns |= {
                "True concepts alone": references,
                "Its 95% interval": [cell.interval() if isinstance(cell, Cell) else "" for cell in references],
                "Gain over that": list(
                    map(
                        Difference.paired,
                        (comparison.cell(v, comparison.measure) for v in comparison.variants),
                        references,
                    )
                ),
            }
            caption += (
                " True concepts alone is a lookup table fitted on train or, where patterns of concepts don't repeat, "
                "the best on validation of that, a linear model and a random forest. It is no bound: a model above it "
                "may use more than its concepts, or may fit them better."
            )
        yield table(
            comparison,
            "minimal_table_6",
            "Task accuracy (Minimal Table 6)",
            caption,
            by_variant(comparison, columns),
            "minimal",
        )

    measured = {metric: name for metric, name in ALIGNMENT.items() if metric in comparison.metrics}
    if measured:
        columns = {name: ours(metric) for metric, name in measured.items()}
        caption = (
            "Between the codes that the head reads and the true concepts, on the test split. Higher is better for "
            "CKA and disentanglement, and lower for OIS."
        )
        untested = f"{caption} None is a mean over samples, so none is tested or set in bold."
        yield table(comparison, "alignment", "Alignment with the concepts", untested, by_variant(comparison, columns))
        yield Plot(
            "minimal_figure_4",
            "Alignment (Minimal Figure 4)",
            f"{caption} Bars are one standard deviation.",
            partial(_bars, comparison, measured),
        )
        if "urr_task" in comparison.metrics:
            yield _correlations(comparison, measured)

    if comparison.own_metrics:
        columns = {
            f"{metric} (%)" if comparison.spec(metric).in_percent else metric: ours(metric)
            for metric in comparison.own_metrics
        }
        yield table(
            comparison, "own_metrics", "Your own metrics", "On the test split.", by_variant(comparison, columns)
        )


def has_little_to_measure(comparison: Comparison, metric: str) -> bool:
    means = [comparison.mean(variant, f"{metric}_cap") for variant in comparison.variants]
    caps = [cap for cap in means if not math.isnan(cap)]
    return bool(caps) and max(caps) < _LEAST_CAP


def urr_column(comparison: Comparison, metric: str) -> list[object]:
    """Return each variant's URR, with the lowest marked. A value below 0 says that a probe failed, and wins nothing."""
    cells: list[object] = [comparison.cell(variant, metric) for variant in comparison.variants]
    has_failed = any(isinstance(cell, Cell) and cell.mean < 0 for cell in cells)
    return (
        cells if has_failed or has_little_to_measure(comparison, metric) else mark_winner(cells, higher_is_better=False)
    )


def _leakage(comparison: Comparison, metric: str, number: int, name: str) -> Artefact:
    def optional(suffix: str) -> list[object]:
        cells = [comparison.cell(variant, metric + suffix) for variant in comparison.variants]
        return [cell if isinstance(cell, Cell) else "" for cell in cells]

    columns: dict[str, list[object]] = {}
    if metric in comparison.metrics:
        intervals = [cell.interval() if isinstance(cell, Cell) else "" for cell in optional("")]
        columns = {"URR (%)": urr_column(comparison, metric), "95% interval": list(intervals)}
    titles = {"_floor": "Noise floor", "_cap": "Cap", "_sampled": "On sampled z", "_authors": "Authors' estimator"}
    columns |= {title: optional(suffix) for suffix, title in titles.items() if metric + suffix in comparison.metrics}
    caption = (
        f"URR is the share of the {name} nuisances' entropy that a model's codes z explain beyond the true concepts, "
        "by probes' test cross-entropy; lower is better. The floor is the same on shuffled codes, and a value below 0 "
        "means that a probe failed."
    )
    if "Cap" in columns:
        caption += " The cap is what the true concepts leave to explain, H(n | c) / H(n)."
    if has_little_to_measure(comparison, metric):
        caption += f" It is under {_LEAST_CAP}% here, so there is next to nothing to measure, and no row is ranked."
    if "Authors' estimator" in columns:
        columns["Published"] = [published("minimal", comparison, variant, metric) for variant in comparison.variants]
        caption += " The authors' estimator is theirs, which also counts a probe's overconfidence as leakage."
    elif any(published("minimal", comparison, variant, metric) for variant in comparison.variants):
        caption += " The published values come from another estimator, and are shown with eval.metrics=urr_authors."
    binary = [model for model in _READ_BITS if any(variant.model == model for variant in comparison.variants)]
    if binary:
        caption += f" For {', '.join(binary)}, z is the concept logits, but the head reads only 0/1 values."
    title = f"Leakage of {name} nuisances (Minimal Table {number})"
    return table(comparison, f"minimal_table_{number}", title, caption, by_variant(comparison, columns), "minimal")


class Correlation(NamedTuple):
    """Spearman's ρ with task-related URR. NaN where the points are too few."""

    over_configs: float
    configs: int
    over_models: float
    models: int
    p_value: float
    """Over models: one model's configs are no independent points."""


def correlation(comparison: Comparison, metric: str) -> Correlation:
    rows = [
        (variant.model, comparison.mean(variant, metric), comparison.mean(variant, "urr_task"))
        for variant in comparison.variants
    ]
    configs = pd.DataFrame(rows, columns=["model", "value", "urr"]).dropna()
    models = configs.groupby("model").mean()
    over_models, p_value = rank_correlation(models.value, models.urr)
    return Correlation(rank_correlation(configs.value, configs.urr)[0], len(configs), over_models, len(models), p_value)


def _by_seed(comparison: Comparison, variants: list[Variant], metric: str) -> pd.DataFrame:
    """Return a metric with a row for each variant that has it, and a column for each seed."""
    cells = {place: comparison.cell(variant, metric) for place, variant in enumerate(variants)}
    rows = {
        place: {comparison.seed_of[run_id]: value for run_id, value in cell.values.items()}
        for place, cell in cells.items()
        if isinstance(cell, Cell)
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def _correlation_cells(first: pd.DataFrame, second: pd.DataFrame) -> tuple[object, Interval, int]:
    """Return Spearman's ρ over the configs that both tables have, its interval, and the number of those configs."""
    first, second = first.align(second, join="inner")
    seeds = first.notna().all() & second.notna().all()
    if len(first) < _LEAST_CONFIGS or not seeds.any():
        return Absent.NOT_APPLICABLE, Interval(math.nan, math.nan), len(first)
    estimate, low, high = correlation_over_seeds(first.loc[:, seeds], second.loc[:, seeds])
    return Rounded(estimate, 2), Interval(low, high, 2), len(first)


def _correlation_with_gamma(comparison: Comparison, families: list[list[Variant]]) -> Artefact:
    rows = []
    for family in families:
        urr = _by_seed(comparison, family, "urr_task")
        gammas = pd.DataFrame({seed: [variant.config[_GAMMA] for variant in family] for seed in urr})
        rho, interval, count = _correlation_cells(urr, gammas)
        row = {"Model": family[0].arm, "Values of γ": count, "Seeds": urr.shape[1]}
        rows.append(row | {"Spearman ρ": rho, "95% interval": interval})
    caption = (
        "The rank correlation between γ, the weight of the information bottleneck, and the mean task-related leakage "
        "(URR) on the test split. At −1, each larger weight leaks less. The interval comes from resampling the seeds, "
        f"and has no width if every resample ranks the weights alike. It needs {_LEAST_CONFIGS} values of γ."
    )
    return table(comparison, "urr_gamma_correlation", "The correlation of leakage with γ", caption, rows)


def _correlations(comparison: Comparison, measured: dict[str, str]) -> Artefact:
    variants = comparison.variants
    rows = []
    for metric, name in measured.items():
        values = _by_seed(comparison, variants, metric)
        rho, interval, count = _correlation_cells(values, _by_seed(comparison, variants, "urr_task"))
        row: dict[str, object] = {"Metric": name, "Spearman ρ": rho, "95% interval": interval, "Configs": count}
        if "urr_task_authors" in comparison.metrics:
            rho, interval, _ = _correlation_cells(values, _by_seed(comparison, variants, "urr_task_authors"))
            row |= {"With the authors' estimator": rho, "Its 95% interval": interval}
            row["Published"] = published("minimal", comparison, None, f"spearman_{metric}")
        found = correlation(comparison, metric)
        if not math.isnan(found.over_models):
            row["ρ over models"] = Rounded(found.over_models, 2)
            row["95% interval over models"] = Interval(*rank_correlation_interval(found.over_models, found.models), 2)
            row |= {"p": float(f"{found.p_value:.2g}"), "Models": found.models}
        rows.append(row)
    caption = (
        "The rank correlation of each metric with task-related leakage (URR), over these configs' means. Its interval "
        f"comes from resampling the seeds, and it needs {_LEAST_CONFIGS} configs. To speak of other models, take the "
        "correlation over models, each averaged over its configs. That p-value is two-sided, and by permutation below "
        "12 models, and that interval needs four."
    )
    if "urr_task_authors" not in comparison.metrics and published("minimal", comparison, None, "spearman_cka"):
        caption += " The published values come from another estimator, and are shown with eval.metrics=urr_authors."
    if has_little_to_measure(comparison, "urr_task"):
        caption += " URR has next to nothing to measure here, so these correlate with noise."
    return table(
        comparison, "minimal_table_7", "Alignment as a proxy for leakage (Minimal Table 7)", caption, rows, "minimal"
    )


def _against_gamma(comparison: Comparison, families: list[list[Variant]]) -> Figure:
    figure, all_axes = new_panels(2)
    plain = next((variant for variant in comparison.best_per_model if variant.model == "cbm"), None)
    for axes, (metric, name) in zip(
        all_axes, {"urr_task": "URR (%)", comparison.measure: comparison.measure_name}.items(), strict=True
    ):
        gammas: set[float] = set()
        for family in families:
            found = {variant.config[_GAMMA]: comparison.cell(variant, metric) for variant in family}
            cells = {gamma: cell for gamma, cell in sorted(found.items()) if isinstance(cell, Cell)}
            means = np.array([cell.mean for cell in cells.values()])
            bars = np.nan_to_num(np.abs(np.array([cell.ends for cell in cells.values()]).reshape(-1, 2).T - means))
            axes.errorbar(
                list(cells), means, bars, fmt="o-", capsize=2, color=colour(family[0].model), label=family[0].arm
            )
            gammas |= cells.keys()
        cell = comparison.cell(plain, metric) if plain else None
        if plain and isinstance(cell, Cell):
            axes.axhline(cell.mean, color=colour("cbm"), label=plain.label)
            axes.axhspan(*np.nan_to_num(cell.ends, nan=cell.mean), color=colour("cbm"), alpha=0.15, linewidth=0)
        least = min(filter(None, gammas), default=1)
        axes.set_xscale("symlog", linthresh=least)
        axes.set_xlim(min(gammas, default=0) - 0.2 * least, 1.5 * max([*gammas, least]))
        axes.set_xticks(sorted(gammas), [f"{gamma:g}" for gamma in sorted(gammas)])
        axes.minorticks_off()
        axes.set(xlabel="γ (model.ib_weight)", ylabel=name)
    all_axes[0].axhline(0, color=GREY, linewidth=0.6)
    return legend(figure)


def _bars(comparison: Comparison, measured: dict[str, str]) -> Figure:
    labels = [wrapped(variant.label) for variant in comparison.plotted]
    row_height = 0.25 + 0.15 * max(label.count("\n") for label in labels)
    figure, all_axes = new_panels(len(measured), height=row_height * len(labels) + 0.6, sharey=True)
    figure.set_figwidth(figure.get_figwidth() + 1.5)
    for axes, (metric, name) in zip(all_axes, measured.items(), strict=True):
        for place, variant in enumerate(comparison.plotted):
            cell = comparison.cell(variant, metric)
            if isinstance(cell, Cell):
                axes.barh(place, cell.mean, xerr=cell.sd, color=colour(variant.model), ecolor="#555555")
            else:
                axes.text(0, place, f" {cell}", va="center")
        axes.set_xlabel(f"{name} ({'higher' if comparison.spec(metric).higher_is_better else 'lower'} is better)")
    all_axes[0].set_yticks(range(len(labels)), labels)
    all_axes[0].invert_yaxis()
    return figure
