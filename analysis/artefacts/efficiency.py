"""The Matryoshka paper's theory against the measurements: decay, the spectral ratio and the error bound."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.artefacts.kinds import Artefact, Plot, table
from analysis.render.plotting import GREY, correction_axis, keyed_line, legend, look, panels, variant_panels
from analysis.stats.cells import Rounded
from analysis.stats.comparison import Comparison
from analysis.stats.decay import MIN_FIXED, DecayFit, efficiency, fit_decay, hellman_raviv
from analysis.stats.papers import published
from analysis.stats.variants import Variant

_PART = "policy:prefix"
_TOO_FEW = "too few errors to fit"


def _wrong(c: Comparison, variant: Variant) -> pd.DataFrame:
    rows = c.rows("stopping", variant, _PART)
    return rows[rows.split == "test"]


def artefacts(c: Comparison) -> Iterator[Artefact]:
    variants = [v for v in c.variants if c.runs_with(v, _PART) and not v.no_concepts]
    if not variants or not c.is_classification:
        return
    per_concept, per_level, errors = [], [], {variant: _wrong(c, variant) for variant in variants}
    with ThreadPoolExecutor() as pool:  # The bootstraps are most of a large report's arithmetic.
        fitted = pool.map(
            lambda v: fit_decay(errors[v].k.to_numpy(), v.levels[-1], len(c.runs_with(v, _PART))), variants
        )
        fits = dict(zip(variants, fitted, strict=True))
    for variant, wrong in errors.items():
        runs, top = len(c.runs_with(variant, _PART)), variant.levels[-1]
        start: dict[str, Any] = {"Model": variant.label, "Runs": runs}
        row: dict[str, Any] = start | {
            "Wrong a run": Rounded(len(wrong) / runs, 1),
            "Never fixed": Rounded(wrong.k.isna().sum() / runs, 1),
        }
        if fit := fits[variant]:
            row |= {
                "decay_rate": Rounded(fit.decay_rate, 4),
                "95% interval": f"{fit.low:.3f} to {fit.high:.3f}",
                "R²": Rounded(fit.r_squared, 2),
            }
            row |= {"Log-count rate": Rounded(fit.log_count_rate, 4), "Its R²": Rounded(fit.log_count_r_squared, 2)}
        else:
            row["decay_rate"] = _TOO_FEW
        rate, r_squared = (published("matryoshka", c, variant, name) for name in ("decay_rate", "decay_r_squared"))
        per_concept.append(row | {"Published rate": rate and f"{rate} (R² {r_squared})"})

        row = start | {"Levels": variant.row["geometric_levels"], "decay_rate": _TOO_FEW}
        if found := efficiency(wrong.level, variant.geometric_levels, runs):
            row |= {
                "decay_rate": Rounded(found.fit.decay_rate, 3),
                "R²": Rounded(found.fit.r_squared, 2),
                "r": Rounded(found.growth, 2),
                "spectral_ratio": Rounded(found.spectral_ratio, 2),
                "95% interval": f"{found.growth * found.fit.low:.3f} to {found.growth * found.fit.high:.3f}",
                "α": Rounded(found.exponent, 2),
                "Regime": found.regime,
                "Expected cost": Rounded(found.expected_cost, 1),
                "Bound": Rounded(found.cost_bound, 1),
                "Flat cost": top,
            }
        per_level.append(row)

    caption = (
        "For test samples that the full head gets wrong, the first number of corrections k that makes it right, "
        "pooled over a config's runs. decay_rate is the geometric distribution's maximum-likelihood γ, with "
        "never-fixed samples censored; the interval is a bootstrap over samples. The log-count rate is a line "
        f"through the log counts, the nearest to the paper's fit. A fit needs {MIN_FIXED} fixed errors a run."
    )
    yield table(c, "decay_per_concept", "Decay per concept (Matryoshka D.6)", caption, per_concept, "matryoshka")
    caption = (
        "The same per geometric level, which is the γ of Theorem 1. spectral_ratio is ρ = rγ, and its interval "
        "decides the regime. α = 1 + log γ / log r. Expected cost is the mean size of the first level that fixes an "
        "error, or all concepts if none does. The bound is Theorem 3's, with the smallest constant that fits. Flat "
        "cost is that of checking every concept. Flat models are corrected in their own model.order too."
    )
    yield table(c, "spectral_ratio", "Spectral ratio and cost (Matryoshka Theorems 1 and 3)", caption, per_level)

    if shown := [variant for variant in c.best_per_arm if len(errors.get(variant, ()))]:
        caption = (
            "Among initially wrong test samples: the share fixed by k corrections, the accuracy that the k-th adds, "
            "and the share first fixed at k (dots) with its geometric fit."
        )
        # Dots have only a colour to tell them apart, so this has room for one arm of each model.
        firsts = [next(arms) for _, arms in groupby(shown, lambda variant: variant.model)]
        draw = partial(_recovery, c, firsts, errors, fits)
        yield Plot("matryoshka_figure_5", "Recovery (Matryoshka Figure 5)", caption, draw)
        caption = (
            "H(Y | corrected concepts) is estimated by the full head's test cross-entropy in bits, which can only "
            "overstate it. ε adds up, over corrected concepts, the KL divergence from the true 0/1 values to the "
            "predicted probabilities in ten bins. It ignores dependence between concepts and changes with the bin "
            "width, so it is a rough guide. Above 100% a bound says nothing, and the axis stops at 150%."
        )
        yield Plot("error_bound", "The Hellman-Raviv bound (Matryoshka Theorem 2)", caption, partial(_bound, c, shown))


def _recovery(
    c: Comparison, variants: list[Variant], errors: dict[Variant, pd.DataFrame], fits: dict[Variant, DecayFit | None]
) -> Figure:
    figure, (fixed, gain, decay) = panels(3)
    for variant in variants:
        first, ks, style = errors[variant].k, np.arange(1, variant.levels[-1] + 1), look(variant, variants)
        shares = 100 * first.value_counts().reindex(ks, fill_value=0).to_numpy() / len(first)
        fixed.plot([0, *ks], [0, *shares.cumsum()], **style)
        gain.plot(100 * c.curves(variant, "prefix").mean(axis=1).diff(), linewidth=1, **style)
        decay.plot(ks[shares > 0], shares[shares > 0], ".", color=style["color"], alpha=0.5)
        if fit := fits[variant]:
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


def _bound(c: Comparison, variants: list[Variant]) -> Figure:
    figure, all_axes = variant_panels(variants, "Concepts corrected", "Error (%)")
    for variant, axes in all_axes.items():
        accuracy, bits, shift = (
            c.curves(variant, "prefix", column=name).mean(axis=1) for name in ("accuracy", "cross_entropy", "shift")
        )
        lines = {
            "measured error": (1 - accuracy, "-"),
            "bound without ε": (hellman_raviv(bits), "--"),
            "bound with ε": (hellman_raviv(bits, shift), ":"),
        }
        for name, (values, dashes) in lines.items():
            keyed_line(axes, variant, name, accuracy.index, 100 * values, linestyle=dashes)
        axes.axhline(100, color=GREY, linewidth=0.6)
        axes.set_ylim(0, 150)
        correction_axis(axes, variant.levels[-1])
    return legend(figure)
