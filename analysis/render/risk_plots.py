"""The calibration plot and the decision curve of two classes, as the report and `score` draw them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from numpy.typing import NDArray

from analysis.render.plotting import GREY, legend, new_panels


class RiskCurves(NamedTuple):
    """One model's lines."""

    series: Mapping[str, tuple[NDArray[Any], NDArray[Any]]]
    """The points of `calibration`, `net_benefit` and `flag_all`."""
    threshold: float
    style: dict[str, Any]


def draw_risks(models: Sequence[RiskCurves]) -> Figure:
    figure, (calibration, benefit) = new_panels(2, height=3.2)
    calibration.plot([0, 100], [0, 100], color=GREY, linewidth=0.8)
    for model in models:
        risks, rates = model.series["calibration"]
        style: dict[str, Any] = model.style | {"marker": "o", "markevery": None}
        (line,) = calibration.plot(100 * risks, 100 * rates, linewidth=1.2, **style)
        thresholds, benefits = model.series["net_benefit"]
        benefit.plot(100 * thresholds, 100 * benefits, linewidth=1.2, color=line.get_color(), ls=line.get_linestyle())
    thresholds, of_all = models[0].series["flag_all"]
    benefit.plot(100 * thresholds, 100 * of_all, color=GREY, linestyle="--", linewidth=1, label="flag all")
    benefit.axhline(0, color=GREY, linestyle=":", linewidth=1, label="flag none")
    if len(models) == 1:
        benefit.axvline(100 * models[0].threshold, color="black", linewidth=0.6, label="its threshold")
    highest = 100 * max(of_all[0], *(model.series["net_benefit"][1].max() for model in models), 0.01)
    calibration.set(title="Calibration", xlabel="Mean risk (%)", ylabel="Observed rate (%)")
    benefit.set(title="Decision curve", xlabel="Risk at which one would act (%)", ylabel="Net benefit per 100 cases")
    benefit.set(xlim=(0, 100), ylim=(-0.2 * highest, 1.15 * highest))
    return legend(figure)
