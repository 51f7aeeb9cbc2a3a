"""The Minimal CBM paper's tables and figures on leakage and alignment."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.figure import Figure

from analysis.artefacts.kinds import Artefact, Plot, by_variant, table
from analysis.render.plotting import colour, panels, wrapped
from analysis.stats.agreement import rank_correlation
from analysis.stats.cells import Cell, Rounded, mark_winner
from analysis.stats.comparison import Comparison
from analysis.stats.papers import published

ALIGNMENT = {"cka": "CKA", "disentanglement": "Disentanglement", "ois": "OIS"}
_READ_BITS = ("hard", "arcbm", "scbm")


def artefacts(c: Comparison) -> Iterator[Artefact]:
    def ours(metric: str) -> list[object]:
        return [c.cell(variant, metric) for variant in c.variants]

    # The paper's figures are for its split into concepts and nuisances.
    has_nuisances = any(c.spec(metric).part == "urr" for metric in c.metrics)

    def theirs(metric: str) -> list[str]:
        return [published("minimal", c, variant, metric) if has_nuisances else "" for variant in c.variants]

    columns: dict[str, Sequence[object]]
    for kind, number, name in (("task", 3, "task-related"), ("unrelated", 4, "unrelated")):
        if (metric := f"urr_{kind}") in c.metrics:
            columns = {"URR (%)": mark_winner(ours(metric), False), "Noise floor": ours(f"{metric}_floor")}
            if f"{metric}_sampled" in c.metrics:
                columns["On sampled z"] = [cell if isinstance(cell, Cell) else "" for cell in ours(f"{metric}_sampled")]
            columns |= {"Authors' estimator": ours(f"{metric}_entropy"), "Published": theirs(metric)}
            caption = (
                f"How much of the {name} nuisances' entropy the mean z explains beyond the true concepts, by probes' "
                "test cross-entropy; lower is better. The floor is the same on shuffled z. The authors' estimator uses "
                "the probes' own predictive entropy, as the published figures do."
            )
            if binary := [model for model in _READ_BITS if any(variant.model == model for variant in c.variants)]:
                caption += f" For {', '.join(binary)}, z is the concept logits, but the head reads only 0/1 values."
            yield table(
                c,
                f"minimal_table_{number}",
                f"Leakage of {name} nuisances (Minimal Table {number})",
                caption,
                by_variant(c, columns),
                "minimal",
            )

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
        ceilings = [c.curves(variant, "ceiling", "lookup") for variant in c.variants]
        known = [curve.iloc[-1].mean() for curve in ceilings if len(curve)]
        caption = "On the test split." + (
            f" True concepts alone allow {max(known):.1%}; anything above that comes from leakage." if known else ""
        )
        columns = {c.measure_name: ours(c.measure), "Published": theirs("accuracy")}
        yield table(c, "minimal_table_6", "Task accuracy (Minimal Table 6)", caption, by_variant(c, columns), "minimal")

    if measured := {metric: name for metric, name in ALIGNMENT.items() if metric in c.metrics}:
        columns = {
            name: mark_winner(ours(metric), c.spec(metric).higher_is_better) for metric, name in measured.items()
        }
        caption = (
            "Between z and the true concepts on the test split. Higher is better for CKA and disentanglement, lower "
            "for OIS."
        )
        yield table(c, "alignment", "Alignment with the concepts", caption, by_variant(c, columns))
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


def correlation(c: Comparison, metric: str) -> tuple[float, float, int]:
    """Spearman's ρ with task-related URR across configs, its p-value, and their number. NaN if they are too few."""
    pairs = [pair for v in c.variants if not math.isnan(sum(pair := (c.mean(v, metric), c.mean(v, "urr_task"))))]
    return *rank_correlation([a for a, _ in pairs], [b for _, b in pairs]), len(pairs)


def _correlations(c: Comparison, measured: dict[str, str]) -> Artefact:
    rows = []
    for metric, name in measured.items():
        rho, p, configs = correlation(c, metric)
        row: dict[str, object] = {"Metric": name, "Spearman ρ": "too few configs"}
        if not math.isnan(rho):
            row |= {"Spearman ρ": Rounded(rho, 2), "p": float(f"{p:.2g}")}
        rows.append(row | {"Configs": configs, "Published": published("minimal", c, None, f"spearman_{metric}")})
    caption = (
        "Rank correlation with task-related URR across configs, each averaged over its seeds. The p-value is "
        "two-sided, and by permutation below 12 configs."
    )
    return table(c, "minimal_table_7", "Alignment as a proxy for leakage (Minimal Table 7)", caption, rows, "minimal")


def _bars(c: Comparison, measured: dict[str, str]) -> Figure:
    labels = [wrapped(variant.label) for variant in c.plotted]
    row_height = 0.25 + 0.15 * max(label.count("\n") for label in labels)
    figure, all_axes = panels(len(measured), height=row_height * len(labels) + 0.6, sharey=True)
    figure.set_figwidth(figure.get_figwidth() + 1.5)
    for axes, (metric, name) in zip(all_axes, measured.items(), strict=True):
        for place, variant in enumerate(c.plotted):
            if isinstance(cell := c.cell(variant, metric), Cell):
                axes.barh(place, cell.mean, xerr=cell.sd, color=colour(variant.model), ecolor="#555555")
            else:
                axes.text(0, place, f" {cell}", va="center")
        axes.set_xlabel(f"{name} ({'higher' if c.spec(metric).higher_is_better else 'lower'} is better)")
    all_axes[0].set_yticks(range(len(labels)), labels)
    all_axes[0].invert_yaxis()
    return figure
