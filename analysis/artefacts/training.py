"""How training went: the loss on train and the score on validation, epoch by epoch."""

from collections.abc import Iterator
from functools import partial

from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot
from analysis.render.bands import banded_line
from analysis.render.plotting import legend, line_style, new_panels
from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    variants = [variant for variant in comparison.plotted_arms if len(comparison.rows("history", variant))]
    if variants:
        caption = (
            "Each arm's best config, through its full head. Bands are one standard deviation over seeds. Models have "
            "different losses, so only a loss curve's shape compares."
        )
        if any(variant.config.get("train.keep") == "best" for variant in variants):
            caption += " Dots mark the epochs whose weights were kept."
        yield Plot("training", "Training and validation curves", caption, partial(_curves, comparison, variants))


def _curves(comparison: Comparison, variants: list[Variant]) -> Figure:
    figure, (train, val) = new_panels(2)
    kept = dict(zip(comparison.runs.run_id, comparison.runs.best_epoch, strict=True))
    for variant in variants:
        history = comparison.rows("history", variant)
        style = line_style(variant, variants)
        losses = history[(history.split == "train") & (history.metric == "loss")]
        scores = history[(history.split == "val") & (history.metric == comparison.measure)]
        scores = scores[scores.level == scores.run_id.astype(str).map(comparison.top_of)]
        for axes, rows, scale in ((train, losses, 1), (val, scores, 100)):
            by_epoch = (scale * rows.value).groupby(rows.epoch)
            dots = {"marker": ".", "markevery": None} if by_epoch.ngroups < 4 else {}
            banded_line(axes, by_epoch.mean().index, by_epoch.mean(), by_epoch.std(), style | dots)
        chosen = scores[scores.epoch == scores.run_id.astype(str).map(kept)]
        val.plot(chosen.epoch, 100 * chosen.value, "o", color=style["color"])
    if train.dataLim.y0 > 0 and train.dataLim.y1 > 10 * train.dataLim.y0:
        train.set_yscale("log")
        train.yaxis.set_major_formatter("{x:g}")
        train.minorticks_off()
    for axes, name in ((train, "Loss on train"), (val, f"{comparison.measure_name} on validation")):
        axes.set(xlabel="Epoch", ylabel=name)
        axes.locator_params("x", integer=True)
    return legend(figure)
