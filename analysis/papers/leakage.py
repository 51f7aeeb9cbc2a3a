"""The Minimal CBM paper's tables and figures on leakage and alignment."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, by_variant, table
from analysis.render.plotting import GREY, colour, legend, panels, wrapped
from analysis.stats.agreement import rank_correlation, rank_correlation_interval
from analysis.stats.cells import Cell, Difference, Rounded, interval_text, mark_winner
from analysis.stats.comparison import Comparison
from analysis.stats.papers import published
from analysis.stats.variants import Variant

ALIGNMENT = {"cka": "CKA", "disentanglement": "Disentanglement", "ois": "OIS"}
_GAMMA = "model.ib_weight"
_READ_BITS = ("hard", "arcbm", "scbm")
_LEAST_CAP = 5  # Percent. The probes' own noise is about a point.


def artefacts(c: Comparison) -> Iterator[Artefact]:
    def ours(metric: str) -> list[object]:
        return [c.cell(variant, metric) for variant in c.variants]

    # The paper's figures are for its split into concepts and nuisances.
    has_nuisances = any(c.spec(metric).part in ("urr", "urr_authors") for metric in c.metrics)

    def theirs(metric: str) -> list[str]:
        return [published("minimal", c, variant, metric) if has_nuisances else "" for variant in c.variants]

    columns: dict[str, Sequence[object]]
    for metric, number, name in (("urr_task", 3, "task-related"), ("urr_unrelated", 4, "unrelated")):
        if metric in c.metrics or f"{metric}_authors" in c.metrics:
            yield _leakage(c, metric, number, name)
    if "urr_task" in c.metrics and (families := c.families(_GAMMA)):
        caption = (
            "Task-related URR and the task's score against the weight of the information bottleneck, on the test "
            "split. Bars are 95% intervals over seeds and test samples. The band is that of the plain CBM."
        )
        yield Plot("urr_against_gamma", "Leakage against γ", caption, partial(_against_gamma, c, families))

    if "concept_accuracy" in c.metrics:
        columns = {"Concept accuracy (%)": mark_winner(ours("concept_accuracy"))}
        names = {
            "concept_auroc": "AUROC",
            "concept_ece": "Calibration error",
            "concept_brier": "Brier score",
            "concept_rmse": "RMSE (standardised)",
        }
        columns |= {name: ours(metric) for metric, name in names.items() if metric in c.metrics}
        caption = (
            "Means over concepts, on the test split. Calibration error has 15 bins; the Brier score is summed over a "
            "concept's values."
        )
        yield table(
            c,
            "minimal_table_5",
            "Concept predictions (Minimal Table 5)",
            caption,
            by_variant(c, columns | {"Published": theirs("concept_accuracy")}),
            "minimal",
        )

    if has_nuisances:
        columns = {c.measure_name: ours(c.measure), "Published": theirs("accuracy")}
        caption = "On the test split."
        if "true_concept_score" in c.metrics:
            references = [c.cell(variant, "true_concept_score") for variant in c.variants]
            columns |= {
                "True concepts alone": references,
                "Its 95% interval": [cell.interval() if isinstance(cell, Cell) else "" for cell in references],
                "Model less that": list(map(Difference.paired, (c.cell(v, c.measure) for v in c.variants), references)),
            }
            caption += (
                " True concepts alone is a lookup table fitted on train or, where patterns of concepts don't repeat, "
                "the best on validation of that, a linear model and a random forest. It is no bound: a model above it "
                "may use more than its concepts, or may fit them better."
            )
        yield table(c, "minimal_table_6", "Task accuracy (Minimal Table 6)", caption, by_variant(c, columns), "minimal")

    measured = {metric: name for metric, name in ALIGNMENT.items() if metric in c.metrics}
    if measured:
        columns = {name: ours(metric) for metric, name in measured.items()}
        caption = (
            "Between z and the true concepts on the test split. Higher is better for CKA and disentanglement, lower "
            "for OIS."
        )
        untested = f"{caption} None is a mean over samples, so none is tested or set in bold."
        yield table(c, "alignment", "Alignment with the concepts", untested, by_variant(c, columns))
        yield Plot(
            "minimal_figure_4",
            "Alignment (Minimal Figure 4)",
            f"{caption} Bars are one standard deviation.",
            partial(_bars, c, measured),
        )
        if "urr_task" in c.metrics:
            yield _correlations(c, measured)

    if c.own_metrics:
        columns = {f"{metric} (%)" if c.spec(metric).in_percent else metric: ours(metric) for metric in c.own_metrics}
        yield table(c, "own_metrics", "Your own metrics", "On the test split.", by_variant(c, columns))


def has_little_to_measure(c: Comparison, metric: str) -> bool:
    caps = [cap for variant in c.variants if not math.isnan(cap := c.mean(variant, f"{metric}_cap"))]
    return bool(caps) and max(caps) < _LEAST_CAP


def urr_column(c: Comparison, metric: str) -> list[object]:
    """A URR below 0 says that a probe failed, and wins nothing."""
    cells: list[object] = [c.cell(variant, metric) for variant in c.variants]
    has_failed = any(isinstance(cell, Cell) and cell.mean < 0 for cell in cells)
    return cells if has_failed or has_little_to_measure(c, metric) else mark_winner(cells, higher_is_better=False)


def _leakage(c: Comparison, metric: str, number: int, name: str) -> Artefact:
    def optional(suffix: str) -> list[object]:
        return [cell if isinstance(cell := c.cell(variant, metric + suffix), Cell) else "" for variant in c.variants]

    columns: dict[str, list[object]] = {}
    if metric in c.metrics:
        intervals = [cell.interval() if isinstance(cell, Cell) else "" for cell in optional("")]
        columns = {"URR (%)": urr_column(c, metric), "95% interval": list(intervals)}
    titles = {"_floor": "Noise floor", "_cap": "Cap", "_sampled": "On sampled z", "_authors": "Authors' estimator"}
    columns |= {title: optional(suffix) for suffix, title in titles.items() if metric + suffix in c.metrics}
    caption = (
        f"How much of the {name} nuisances' entropy the mean z explains beyond the true concepts, by probes' test "
        "cross-entropy; lower is better. The floor is the same on shuffled z, and a value below 0 means that a probe "
        "failed."
    )
    if "Cap" in columns:
        caption += " The cap is what the true concepts leave to explain, H(n | c) / H(n)."
    if has_little_to_measure(c, metric):
        caption += f" It is under {_LEAST_CAP}% here, so there is next to nothing to measure, and no row is ranked."
    if "Authors' estimator" in columns:
        columns["Published"] = [published("minimal", c, variant, metric) for variant in c.variants]
        caption += " The authors' estimator is theirs, which also counts a probe's overconfidence as leakage."
    elif any(published("minimal", c, variant, metric) for variant in c.variants):
        caption += " The published values come from another estimator, and are shown with eval.metrics=urr_authors."
    binary = [model for model in _READ_BITS if any(variant.model == model for variant in c.variants)]
    if binary:
        caption += f" For {', '.join(binary)}, z is the concept logits, but the head reads only 0/1 values."
    title = f"Leakage of {name} nuisances (Minimal Table {number})"
    return table(c, f"minimal_table_{number}", title, caption, by_variant(c, columns), "minimal")


class Correlation(NamedTuple):
    """Spearman's ρ with task-related URR. NaN where the points are too few."""

    over_configs: float
    configs: int
    over_models: float
    models: int
    p_value: float
    """Over models: one model's configs are no independent points."""


def correlation(c: Comparison, metric: str) -> Correlation:
    rows = [(variant.model, c.mean(variant, metric), c.mean(variant, "urr_task")) for variant in c.variants]
    configs = pd.DataFrame(rows, columns=["model", "value", "urr"]).dropna()
    models = configs.groupby("model").mean()
    over_models, p_value = rank_correlation(models.value, models.urr)
    return Correlation(rank_correlation(configs.value, configs.urr)[0], len(configs), over_models, len(models), p_value)


def _correlations(c: Comparison, measured: dict[str, str]) -> Artefact:
    rows = []
    for metric, name in measured.items():
        found = correlation(c, metric)
        rho = "too few configs" if math.isnan(found.over_configs) else Rounded(found.over_configs, 2)
        row: dict[str, object] = {"Metric": name, "Spearman ρ": rho}
        row["95% interval"] = interval_text(rank_correlation_interval(found.over_configs, found.models), 2)
        row["Configs"] = found.configs
        row["Published"] = published("minimal", c, None, f"spearman_{metric}")
        if not math.isnan(found.over_models):
            row["ρ over models"] = Rounded(found.over_models, 2)
            row["Its 95% interval"] = interval_text(rank_correlation_interval(found.over_models, found.models), 2)
            row |= {"p": float(f"{found.p_value:.2g}"), "Models": found.models}
        rows.append(row)
    caption = (
        "Rank correlation with task-related URR across configs, each averaged over its seeds. One model's configs "
        "are no independent points, so the p-value is for the correlation across models, each averaged over its "
        "configs. It is two-sided, and by permutation below 12 models. Both intervals count only the models as points, "
        "and need four. The published values use the authors' estimator."
    )
    if has_little_to_measure(c, "urr_task"):
        caption += " URR has next to nothing to measure here, so these correlate with noise."
    return table(c, "minimal_table_7", "Alignment as a proxy for leakage (Minimal Table 7)", caption, rows, "minimal")


def _against_gamma(c: Comparison, families: list[list[Variant]]) -> Figure:
    figure, all_axes = panels(2)
    plain = next((variant for variant in c.best_per_model if variant.model == "cbm"), None)
    for axes, (metric, name) in zip(all_axes, {"urr_task": "URR (%)", c.measure: c.measure_name}.items(), strict=True):
        gammas: set[float] = set()
        for family in families:
            found = {variant.config[_GAMMA]: c.cell(variant, metric) for variant in family}
            cells = {gamma: cell for gamma, cell in sorted(found.items()) if isinstance(cell, Cell)}
            means = np.array([cell.mean for cell in cells.values()])
            bars = np.nan_to_num(np.abs(np.array([cell.ends for cell in cells.values()]).reshape(-1, 2).T - means))
            axes.errorbar(
                list(cells), means, bars, fmt="o-", capsize=2, color=colour(family[0].model), label=family[0].arm
            )
            gammas |= cells.keys()
        if plain and isinstance(cell := c.cell(plain, metric), Cell):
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


def _bars(c: Comparison, measured: dict[str, str]) -> Figure:
    labels = [wrapped(variant.label) for variant in c.plotted]
    row_height = 0.25 + 0.15 * max(label.count("\n") for label in labels)
    figure, all_axes = panels(len(measured), height=row_height * len(labels) + 0.6, sharey=True)
    figure.set_figwidth(figure.get_figwidth() + 1.5)
    for axes, (metric, name) in zip(all_axes, measured.items(), strict=True):
        for place, variant in enumerate(c.plotted):
            cell = c.cell(variant, metric)
            if isinstance(cell, Cell):
                axes.barh(place, cell.mean, xerr=cell.sd, color=colour(variant.model), ecolor="#555555")
            else:
                axes.text(0, place, f" {cell}", va="center")
        axes.set_xlabel(f"{name} ({'higher' if c.spec(metric).higher_is_better else 'lower'} is better)")
    all_axes[0].set_yticks(range(len(labels)), labels)
    all_axes[0].invert_yaxis()
    return figure
