"""The one table and the one figure of the report's first screen."""

from collections import defaultdict
from functools import partial

from matplotlib.figure import Figure

from analysis.render.artefact import Plot, Table
from analysis.render.plotting import GREY, correction_axis, line_style
from analysis.stats.answer import Answer, listing
from analysis.stats.scoreboard import scoreboard, scoreboard_notes
from analysis.stats.variants import Variant

_MOST_LINES = 9


def scores(answer: Answer) -> Table:
    cells = scoreboard(answer)
    return Table("answer", "Every arm, beside the references", scoreboard_notes(answer, cells), cells)


def curves(answer: Answer) -> Plot | None:
    if answer.curve(answer.model).empty:
        return None
    if answer.people:
        caption = (
            f"On the test split, with {answer.people.name}. Each model asks the most informative question next, and "
            "weighs the answer."
        )
    else:
        labels: dict[str | None, list[str]] = defaultdict(list)
        for variant in _drawn(answer):
            labels[answer.policy_of(variant)].append(variant.label)
        policies = [f"“{policy}” for {listing(names)}" for policy, names in labels.items()]
        caption = f"On the test split, with a perfect expert. The policies that ask are: {'; '.join(policies)}."
    return Plot("answer", "What a person's answers buy", caption, partial(_draw, answer))


def _drawn(answer: Answer) -> list[Variant]:
    """Return the arms to draw: the chosen one, the control, and as many others as fit."""
    arms = [variant for variant in answer.rows if len(answer.curve(variant))]
    arms.sort(key=lambda variant: variant not in (answer.model, answer.control))
    return arms[:_MOST_LINES]


def _draw(answer: Answer) -> Figure:
    comparison = answer.comparison
    figure = Figure((5.2, 3.7), layout="constrained")
    axes = figure.subplots()
    most = 0
    for variant in _drawn(answer):
        curve = answer.curve(variant)
        width = 2.6 if variant is answer.model else 1.2
        among = comparison.plotted_arms if variant in comparison.plotted_arms else [variant]
        axes.plot(curve, linewidth=width, zorder=1 + width, **line_style(variant, among))
        most = max(most, len(curve) - 1)
    references = [("probe", "linear probe, unaided", ":"), ("concepts", "true concepts", "--")]
    for name, label, dashes in [] if answer.people else references:
        if f"{name}_{answer.curve_metric}" in comparison.metrics:
            axes.axhline(
                comparison.mean(answer.model, f"{name}_{answer.curve_metric}"), color=GREY, ls=dashes, lw=1, label=label
            )
    correction_axis(axes, most)
    if answer.people:
        axes.set_xlabel("Questions")
    axes.set_ylabel(f"{answer.curve_name[0].upper()}{answer.curve_name[1:]} (%)")
    figure.legend(loc="outside lower center", ncols=3, fontsize=8)
    return figure
