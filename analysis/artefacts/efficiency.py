"""The Matryoshka paper's theory against the measurements: decay, the spectral ratio and the error bound."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.artefacts.kinds import GREY, Artefact, Plot, colour, legend, look, panels, table
from analysis.comparison import Comparison, Variant
from analysis.fits.decay import MIN_FIXED, efficiency, fit_decay, hellman_raviv

_TOO_FEW = "too few errors to fit"


def _wrong(c: Comparison, variant: Variant) -> pd.DataFrame:
    rows = c.rows("stopping", variant)
    return rows[rows.split == "test"]


def artefacts(c: Comparison) -> Iterator[Artefact]:
    variants = [v for v in c.variants if "policy:prefix" in v.row["evaluated"] and not v.row["not_applicable"]]
    if not variants or not c.is_classification:
        return
    per_concept, per_level = [], []
    for variant in variants:
        wrong, runs, top = _wrong(c, variant), len(variant.run_ids), variant.levels[-1]
        start: dict[str, Any] = {"Model": variant.label, "Runs": runs}
        row: dict[str, Any] = start | {
            "Wrong a run": round(len(wrong) / runs, 1),
            "Never fixed": round(wrong.k.isna().sum() / runs, 1),
        }
        if fit := fit_decay(wrong.k, top, runs):
            row |= {
                "decay_rate": round(fit.decay_rate, 4),
                "95% interval": f"{fit.low:.3f} to {fit.high:.3f}",
                "R²": round(fit.r_squared, 2),
            }
            row |= {"Log-count rate": round(fit.log_count_rate, 4), "Its R²": round(fit.log_count_r_squared, 2)}
        else:
            row["decay_rate"] = _TOO_FEW
        per_concept.append(
            row | {"Published rate": "0.9636 (R² 0.48)" if (c.dataset, variant.model) == ("cub", "matryoshka") else ""}
        )

        levels = [int(level) for level in variant.row["geometric_levels"].split("-")]
        row = start | {"Levels": variant.row["geometric_levels"], "decay_rate": _TOO_FEW}
        if found := efficiency(wrong.level, levels, runs):
            row |= {
                "decay_rate": round(found.fit.decay_rate, 3),
                "R²": round(found.fit.r_squared, 2),
                "r": round(found.growth, 2),
                "spectral_ratio": round(found.spectral_ratio, 2),
                "95% interval": f"{found.growth * found.fit.low:.2f} to {found.growth * found.fit.high:.2f}",
                "α": round(found.exponent, 2),
                "Regime": found.regime,
                "Expected cost": round(found.expected_cost, 1),
                "Bound": round(found.cost_bound, 1),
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
        "error, or all concepts if none does. The bound is Theorem 3's, with the smallest constant that fits. A flat "
        "CBM, having no order, checks every concept."
    )
    yield table(c, "spectral_ratio", "Spectral ratio and cost (Matryoshka Theorems 1 and 3)", caption, per_level)

    if shown := [variant for variant in c.best_per_model if variant in variants and len(_wrong(c, variant))]:
        caption = (
            "Among initially wrong test samples: the share fixed by k corrections, the accuracy that the k-th adds, "
            "and the share first fixed at k (dots) with its geometric fit."
        )
        yield Plot("matryoshka_figure_5", "Recovery (Matryoshka Figure 5)", caption, partial(_recovery, c, shown))
        caption = (
            "H(Y | corrected concepts) is estimated by the full head's test cross-entropy in bits, which can only "
            "overstate it. ε adds up, over corrected concepts, the KL divergence from the true 0/1 values to the "
            "predicted probabilities in ten bins. It ignores dependence between concepts and changes with the bin "
            "width, so it is a rough guide. Above 100% the bound says nothing."
        )
        yield Plot("error_bound", "The Hellman-Raviv bound (Matryoshka Theorem 2)", caption, partial(_bound, c, shown))


def _recovery(c: Comparison, variants: list[Variant]) -> Figure:
    figure, (fixed, gain, decay) = panels(3)
    for variant in variants:
        first, ks, style = _wrong(c, variant).k, np.arange(1, variant.levels[-1] + 1), look(variant, variants)
        shares = 100 * first.value_counts().reindex(ks, fill_value=0).to_numpy() / len(first)
        fixed.plot([0, *ks], [0, *shares.cumsum()], **style)
        gain.plot(100 * c.curves(variant, "prefix").mean(axis=1).diff(), linewidth=1, **style)
        decay.plot(ks[shares > 0], shares[shares > 0], ".", color=style["color"], alpha=0.5)
        if fit := fit_decay(first, len(ks), len(variant.run_ids)):
            fitted = 100 * (1 - fit.decay_rate) * fit.decay_rate ** (ks - 1)
            decay.plot(ks, np.where(fitted > 30 / len(first), fitted, np.nan), **style)
    fixed.set(xlabel="Concepts corrected", ylabel="Errors fixed (%)")
    gain.set(xlabel="Concepts corrected", ylabel="Accuracy gained (points)")
    decay.set(xlabel="Concepts corrected", ylabel="First fixed here (%)")
    if any(len(line.get_xdata()) for line in decay.lines):  # type: ignore[arg-type]
        decay.set_yscale("log")
        decay.yaxis.set_major_formatter("{x:g}")
        decay.minorticks_off()
    return legend(figure)


def _bound(c: Comparison, variants: list[Variant]) -> Figure:
    figure, all_axes = panels(len(variants), 2 if len(variants) == 4 else 3, 2.4, sharey=True)
    for axes, variant in zip(all_axes, variants, strict=True):
        accuracy, bits, shift = (
            c.curves(variant, "prefix", column=name).mean(axis=1) for name in ("accuracy", "cross_entropy", "shift")
        )
        lines = {
            "measured error": (1 - accuracy, "-"),
            "bound without ε": (hellman_raviv(bits), "--"),
            "bound with ε": (hellman_raviv(bits, shift), ":"),
        }
        for name, (values, dashes) in lines.items():
            axes.plot(accuracy.index, 100 * values, dashes, color=colour(variant.model))
            axes.plot([], dashes, color=GREY, label=name)
        axes.axhline(100, color=GREY, linewidth=0.6)
        axes.set(title=variant.label, xlabel="Concepts corrected", ylabel="Error (%)")
    return legend(figure)
