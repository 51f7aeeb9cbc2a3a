"""The Matryoshka paper's theory against the measurements: decay, the spectral ratio and the error bound."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, table
from analysis.render.plotting import GREY, correction_axis, keyed_line, legend, line_style, new_panels, variant_panels
from analysis.stats.cells import Rounded, interval_text
from analysis.stats.comparison import Comparison
from analysis.stats.decay import MIN_FIXED, DecayFit, fit_decay, hellman_raviv
from analysis.stats.efficiency import Efficiency, pooled_efficiency
from analysis.stats.papers import published
from analysis.stats.variants import Variant
from cbmcore.store.uncertainty import SampleScores, over_seeds

_PART = "policy:prefix"


def _wrong(comparison: Comparison, variant: Variant) -> pd.DataFrame:
    rows = comparison.rows("stopping", variant, _PART)
    return rows[rows.split == "test"]


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    variants = [
        v
        for v in comparison.detailed
        if comparison.runs_with(v, _PART) and not v.no_concepts and comparison.has_one_size(v)
    ]
    if not variants or not comparison.is_classification:
        return
    errors = {variant: _wrong(comparison, variant) for variant in variants}
    efficiency = {v: pooled_efficiency(_per_run(comparison, errors[v], "level"), v.geometric_levels) for v in variants}
    fits = {variant: _decay(comparison, variant, errors[variant]) for variant in variants}

    caption = (
        "A perfect expert corrects one level after another, in the model's own order, until the head named here is "
        "right. The "
        "cost is the mean number of concepts that this takes for a test sample that the full head got wrong, or all of "
        "them if no level fixes it. That stop knows the label, which flatters small heads. No model of the decay "
        "enters the cost. The intervals cover seeds and test samples. Theorem 3's bound isn't shown: its constant "
        "could only be fitted to these same samples, so it couldn't fail."
    )
    rows = [_cost_row(comparison, variant, errors[variant], efficiency[variant]) for variant in variants]
    yield table(comparison, "expected_cost", "The expected cost of fixing an error", caption, rows)

    caption = (
        "Theorem 1 is about the tail, so decay_rate, γ, is fitted to the errors that the first geometric level doesn't "
        "fix. Those that no level fixes count at the last. spectral_ratio is ρ = rγ. A regime is named if the interval "
        "of ρ excludes 1 and the last level's share of the errors agrees. In the heavy-tailed regime the cost grows as "
        "K to the power α. χ² tests whether the tail is exactly geometric, which the theorem doesn't need."
    )
    rows = [_regime_row(variant, efficiency[variant]) for variant in variants]
    yield table(comparison, "spectral_ratio", "Spectral ratio and regime (Matryoshka Theorem 1)", caption, rows)

    caption = (
        "For test samples that the full head gets wrong, the first number of corrections k that fixes them, "
        "pooled over a config's runs. decay_rate is the geometric distribution's maximum-likelihood γ, with "
        "never-fixed samples censored; the interval covers seeds and samples. The log-count rate is a line "
        f"through the log counts, the nearest to the paper's fit. A fit needs {MIN_FIXED} fixed errors a run. "
        "A rate per concept isn't the γ of Theorem 1, and says nothing of the regime."
    )
    rows = [_decay_row(comparison, variant, errors[variant], fits[variant]) for variant in variants]
    yield table(comparison, "decay_per_concept", "Decay per concept (Matryoshka D.6)", caption, rows, "matryoshka")

    shown = [variant for variant in comparison.plotted_arms if len(errors.get(variant, ()))]
    if shown:
        caption = (
            "Among initially wrong test samples: the share fixed by k corrections, the accuracy that the k-th adds, "
            "and the share first fixed at k (dots) with its geometric fit."
        )
        # Dots have only a colour to tell them apart, so this has room for one arm of each model.
        firsts = [next(arms) for _, arms in groupby(shown, lambda variant: variant.model)]
        draw = partial(_recovery, comparison, firsts, errors, fits)
        yield Plot("matryoshka_figure_5", "Recovery (Matryoshka Figure 5)", caption, draw)
        caption = (
            "The bound is on the error of the best possible classifier of the corrected concepts. This head may do "
            "worse than that, so its own error can lie above. H(Y | corrected concepts) is estimated by the full "
            "head's test cross-entropy in bits, which can only overstate it. ε adds up, over corrected concepts, the "
            "KL divergence from the true 0/1 values to the predicted probabilities in ten bins. It ignores dependence "
            "between concepts and changes with the bin width, so it is a rough guide. Above 100% a bound says nothing, "
            "and the axis stops at 150%."
        )
        yield Plot(
            "error_bound", "The Hellman-Raviv bound (Matryoshka Theorem 2)", caption, partial(_bound, comparison, shown)
        )


def _decay(comparison: Comparison, variant: Variant, wrong: pd.DataFrame) -> DecayFit | None:
    """The pooled fit, with its interval widened by how much the seeds' own fits differ."""
    steps = variant.levels[-1]
    fit = fit_decay(wrong.k.to_numpy(), steps, len(comparison.runs_with(variant, _PART)))
    if fit is None:
        return None
    rates = [1 - k.count() / k.fillna(steps).sum() for _, k in wrong.groupby("run_id", observed=True).k]
    seeds = np.nan_to_num(over_seeds(rates).half_width)
    below, above = (math.hypot(end - fit.decay_rate, seeds) for end in (fit.low, fit.high))
    return replace(fit, low=max(fit.decay_rate - below, 0), high=min(fit.decay_rate + above, 1))


def _per_run(comparison: Comparison, wrong: pd.DataFrame, column: str) -> list[SampleScores]:
    runs = wrong.groupby("run_id", observed=True)
    return [
        SampleScores(errors[column].to_numpy(float), comparison.groups_of(i, errors["sample"].to_numpy()))
        for i, errors in runs
    ]


def _head(variant: Variant, wrong: pd.DataFrame) -> str:
    """The head that the expert read. A flat model has only the full one."""
    return "matched" if len(variant.levels) > 1 and (wrong["head"] == "matched").all() else "full"


def _cost_row(comparison: Comparison, variant: Variant, wrong: pd.DataFrame, found: Efficiency) -> dict[str, Any]:
    row = {
        "Model": variant.label,
        "Concepts": variant.levels[-1],
        "Geometric levels": variant.row["geometric_levels"],
        "Head": _head(variant, wrong),
        "Expected cost": Rounded(found.expected_cost, 1),
        "95% interval": interval_text(found.cost_interval, 1),
        "Never fixed (%)": Rounded(100 * found.never_fixed, 1),
    }
    if len(variant.levels) > 1 and len(wrong) and wrong.own_cost.notna().all():
        on_its_levels = pooled_efficiency(_per_run(comparison, wrong, "own_cost"), variant.levels)
        row["Own levels"] = variant.row["levels"]
        row |= {
            "Cost on those": Rounded(on_its_levels.expected_cost, 1),
            "Its 95% interval": interval_text(on_its_levels.cost_interval, 1),
        }
    return row


def _regime_row(variant: Variant, found: Efficiency) -> dict[str, Any]:
    return {
        "Model": variant.label,
        "Levels": variant.row["geometric_levels"],
        "r": Rounded(found.growth, 2),
        "decay_rate": Rounded(found.decay_rate, 3),
        "95% interval of γ": interval_text(found.decay_interval, 3),
        "spectral_ratio": Rounded(found.spectral_ratio, 2),
        "95% interval": interval_text(found.ratio_interval, 2),
        "Regime": found.regime,
        "Why": found.reason,
        "α": math.nan if found.exponent is None else Rounded(found.exponent, 2),
        "χ² p": Rounded(found.fit_p_value, 3),
    }


def _decay_row(comparison: Comparison, variant: Variant, wrong: pd.DataFrame, fit: DecayFit | None) -> dict[str, Any]:
    runs = len(comparison.runs_with(variant, _PART))
    row: dict[str, Any] = {
        "Model": variant.label,
        "Runs": runs,
        "Wrong a run": Rounded(len(wrong) / runs, 1),
        "Never fixed": Rounded(wrong.k.isna().sum() / runs, 1),
        "decay_rate": "too few errors to fit",
    }
    if fit:
        row |= {"decay_rate": Rounded(fit.decay_rate, 4), "95% interval": interval_text((fit.low, fit.high), 3)}
        row["R²"] = Rounded(fit.r_squared, 2)
        row |= {"Log-count rate": Rounded(fit.log_count_rate, 4), "Its R²": Rounded(fit.log_count_r_squared, 2)}
    rate, r_squared = (published("matryoshka", comparison, variant, name) for name in ("decay_rate", "decay_r_squared"))
    return row | {"Published rate": f"{rate} (R² {r_squared})" if rate else ""}


def _recovery(
    comparison: Comparison,
    variants: list[Variant],
    errors: dict[Variant, pd.DataFrame],
    fits: dict[Variant, DecayFit | None],
) -> Figure:
    figure, (fixed, gain, decay) = new_panels(3)
    for variant in variants:
        first = errors[variant].k
        ks = np.arange(1, variant.levels[-1] + 1)
        style = line_style(variant, variants)
        shares = 100 * first.value_counts().reindex(ks, fill_value=0).to_numpy() / len(first)
        fixed.plot([0, *ks], [0, *shares.cumsum()], **style)
        accuracy = comparison.curves(variant, "prefix", _head(variant, errors[variant])).mean(axis=1)
        gain.plot(100 * accuracy.diff(), linewidth=1, **style)
        decay.plot(ks[shares > 0], shares[shares > 0], ".", color=style["color"], alpha=0.5)
        fit = fits[variant]
        if fit:
            fitted = 100 * (1 - fit.decay_rate) * fit.decay_rate ** (ks - 1)
            decay.plot(ks, np.where(fitted > 30 / len(first), fitted, np.nan), **style)
    for axes, name in ((fixed, "Errors fixed (%)"), (gain, "Accuracy gained (points)")):
        axes.set_ylabel(name)
        correction_axis(axes, max(variant.levels[-1] for variant in variants))
    decay.set(xlabel="Concepts corrected", ylabel="First fixed here (%)")
    if any(len(line.get_xdata()) for line in decay.lines):  # type: ignore[arg-type]
        decay.set_yscale("log")
        decay.set_ylim(bottom=min(decay.get_ylim()[0], 1))
        decay.locator_params("x", integer=True)
        decay.yaxis.set_major_formatter("{x:g}")
        decay.minorticks_off()
    return legend(figure)


def _bound(comparison: Comparison, variants: list[Variant]) -> Figure:
    figure, all_axes = variant_panels(variants, "Concepts corrected", "Error (%)")
    for variant, axes in all_axes.items():
        accuracy, bits, shift = (
            comparison.curves(variant, "prefix", column=name).mean(axis=1)
            for name in ("accuracy", "cross_entropy", "shift")
        )
        lines = {
            "this head's error": (1 - accuracy, "-"),
            "bound on the best possible error": (hellman_raviv(bits), "--"),
            "the same with ε": (hellman_raviv(bits, shift), ":"),
        }
        for name, (values, dashes) in lines.items():
            keyed_line(axes, variant, name, accuracy.index, 100 * values, linestyle=dashes)
        axes.axhline(100, color=GREY, linewidth=0.6)
        axes.set_ylim(0, 150)
        correction_axis(axes, variant.levels[-1])
    return legend(figure)
