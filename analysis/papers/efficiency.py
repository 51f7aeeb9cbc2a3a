"""The Matryoshka paper's theory against the measurements: decay, the spectral ratio and the error bound."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, table
from analysis.render.plotting import GREY, correction_axis, keyed_line, legend, line_style, new_panels, variant_panels
from analysis.stats.cells import Absent, Interval, Rounded
from analysis.stats.comparison import Comparison
from analysis.stats.decay import MIN_FIXED, DecayFit, fit_decay, hellman_raviv
from analysis.stats.efficiency import Efficiency, pooled_efficiency
from analysis.stats.papers import published
from analysis.stats.variants import Variant
from cbmcore.store.uncertainty import SampleScores, over_seeds

_PART = "policy:prefix"
_NO_MODEL = "none"


@dataclass(frozen=True)
class _Reading:
    """How cheaply a variant's errors are fixed when one head, or the lookup table, is read after each level."""

    label: str
    variant: Variant
    head: str
    efficiency: Efficiency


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
    readings = [reading for variant in variants for reading in _readings(comparison, variant, errors[variant])]
    readings += _lookup_reading(comparison, errors)
    fits = {variant: _decay(comparison, variant, errors[variant]) for variant in variants}

    caption = (
        "Take a test sample that the full head gets wrong. A perfect expert corrects one level of concepts after "
        "another, down the concept ranking, until the head named here is right. The cost is the mean number of "
        "concepts that this takes, or all of them if no level fixes the error. Compare rows with the same head: a "
        "matched head reads only the corrected concepts, and the full head also reads the predicted rest. Stopping "
        "uses the true label, so these costs are optimistic. The intervals cover seeds and test samples."
    )
    has_lookup = readings[-1].head == _NO_MODEL
    if has_lookup:
        caption += " The last row uses no model: it looks the corrected concepts up among the training labels."
    rows = [_cost_row(comparison, reading, errors[reading.variant]) for reading in readings]
    yield table(comparison, "expected_cost", "The expected cost of fixing an error", caption, rows)

    caption = (
        "Does that cost stay small as the number of concepts K grows? Each level is r times as large as the one "
        "before, and fixes γ times as many errors. γ is fitted to the errors that the first level doesn't fix, and "
        "those that no level fixes count at the last. The spectral ratio is ρ = rγ. Below 1 the regime is efficient: "
        "the cost stays bounded whatever K is. Above 1 it is heavy-tailed, and the cost grows as K to the power α. A "
        "regime is named if the interval of ρ excludes 1 and the last level's share of the errors agrees. The χ² test "
        "asks whether the decay is exactly geometric, and decides nothing."
    )
    if has_lookup:
        caption += " The lookup table's row uses no model. A row that only matches it owes its regime to the labels."
    rows = [_regime_row(reading) for reading in readings]
    yield table(comparison, "spectral_ratio", "Spectral ratio and regime (Matryoshka Theorem 1)", caption, rows)

    caption = (
        "For each test sample that the full head gets wrong, take the first number of corrections that fixes it, "
        "through the matched head if the model is nested. The rate per concept is the chance that one more correction "
        "doesn't, by maximum likelihood, with samples that are never fixed censored. Its interval covers seeds and "
        "samples. The log-count rate comes from a line through the logarithms of the counts, which is nearest to the "
        f"paper's fit. A fit needs {MIN_FIXED} fixed errors in each run. Neither rate says anything of the regime."
    )
    rows = [_decay_row(comparison, variant, errors[variant], fits[variant]) for variant in variants]
    yield table(comparison, "decay_per_concept", "Decay per concept (Matryoshka D.6)", caption, rows, "matryoshka")

    shown = [variant for variant in comparison.plotted_arms if len(errors.get(variant, ()))]
    if shown:
        caption = (
            "A perfect expert corrects the concepts in their ranked order. First panel: the share of the initially "
            "wrong test samples that k corrections have fixed. Second: the accuracy that the k-th correction adds over "
            "all test samples, through the full head. Third: the share of those errors that is first fixed at k, as "
            "dots, with its geometric fit. The first and third read a nested model through its matched heads."
        )
        # Dots have only a colour to tell them apart. So this has each model's best arm, and the arm of its own name.
        firsts = [v for v in shown if v in comparison.best_per_model or v.arm == v.model] or shown[:1]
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


def _readings(comparison: Comparison, variant: Variant, wrong: pd.DataFrame) -> Iterator[_Reading]:
    """Yield a model's efficiency through each head that was recorded: the matched one if it has such, and the full."""
    columns = {_head(variant, wrong): "level"}
    if len(wrong) and wrong.full_level.notna().all():
        columns.setdefault("full", "full_level")
    for head, column in columns.items():
        found = pooled_efficiency(_per_run(comparison, wrong, column), variant.geometric_levels)
        yield _Reading(variant.label, variant, head, found)


def _lookup_reading(comparison: Comparison, errors: dict[Variant, pd.DataFrame]) -> list[_Reading]:
    """Return the lookup table's efficiency on the errors of the best config, if that was recorded."""
    for variant in (variant for variant in comparison.ranked if variant in errors):
        wrong = errors[variant]
        if len(wrong) and wrong.lookup_level.notna().all():
            found = pooled_efficiency(_per_run(comparison, wrong, "lookup_level"), variant.geometric_levels)
            return [_Reading(f"Lookup table, on the errors of {variant.label}", variant, _NO_MODEL, found)]
    return []


def _cost_row(comparison: Comparison, reading: _Reading, wrong: pd.DataFrame) -> dict[str, Any]:
    variant = reading.variant
    found = reading.efficiency
    row = {
        "Model": reading.label,
        "Head": reading.head,
        "Expected cost": Rounded(found.expected_cost, 1),
        "95% interval": Interval(*found.cost_interval, 1),
        "Never fixed (%)": Rounded(100 * found.never_fixed, 1),
        "Concepts": variant.levels[-1],
        "Geometric levels": variant.row["geometric_levels"],
    }
    if reading.head == "matched" and len(wrong) and wrong.own_cost.notna().all():
        on_its_levels = pooled_efficiency(_per_run(comparison, wrong, "own_cost"), variant.levels)
        row |= {
            "Trained levels": variant.row["levels"],
            "Cost on those": Rounded(on_its_levels.expected_cost, 1),
            "Its 95% interval": Interval(*on_its_levels.cost_interval, 1),
        }
    return row


def _regime_row(reading: _Reading) -> dict[str, Any]:
    found = reading.efficiency
    return {
        "Model": reading.label,
        "Head": reading.head,
        "Levels": reading.variant.row["geometric_levels"],
        "r": Rounded(found.growth, 2),
        "γ (decay_rate)": Rounded(found.decay_rate, 3),
        "95% interval of γ": Interval(*found.decay_interval, 3),
        "ρ (spectral_ratio)": Rounded(found.spectral_ratio, 2),
        "95% interval": Interval(*found.ratio_interval, 2),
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
        "Errors in a run": Rounded(len(wrong) / runs, 1),
        "Never fixed": Rounded(wrong.k.isna().sum() / runs, 1),
        "Rate per concept": Absent.NOT_APPLICABLE,
    }
    if fit:
        row |= {"Rate per concept": Rounded(fit.decay_rate, 4), "95% interval": Interval(fit.low, fit.high, 3)}
        row["R²"] = Rounded(fit.r_squared, 2)
        row |= {"Log-count rate": Rounded(fit.log_count_rate, 4), "Its R²": Rounded(fit.log_count_r_squared, 2)}
    rate, r_squared = (published("matryoshka", comparison, variant, name) for name in ("decay_rate", "decay_r_squared"))
    return row | {"Published rate": rate, "Published R²": r_squared}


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
        accuracy = comparison.curves(variant, "prefix").mean(axis=1)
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
