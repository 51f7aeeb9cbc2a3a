"""The one table and the one figure of the report's first screen."""

from functools import partial

from matplotlib.figure import Figure

from analysis.render.artefact import Plot, Table
from analysis.render.plotting import GREY, colour, correction_axis
from analysis.stats.answer import Answer

_MOST_RIVALS = 5


def scores(answer: Answer) -> Table:
    caption = "Test scores with 95% intervals."
    cells = answer.scores()
    if len(cells) == 1:
        caption = "Test scores with 95% intervals. Run the study again to add its baselines: nothing is retrained."
    return Table("answer", "The model to take, beside its baselines", caption, cells)


def curves(answer: Answer) -> Plot | None:
    if answer.curve(answer.model).empty:
        return None
    if answer.people:
        caption = f"With {answer.people.name}. Each model asks by information, and weighs the answers."
    else:
        caption = "With a perfect expert. Each model asks in its own order."
    return Plot("answer", "What a person's answers buy", caption, partial(_draw, answer))


def _draw(answer: Answer) -> Figure:
    comparison = answer.comparison
    figure = Figure((4.7, 3.5), layout="constrained")
    axes = figure.subplots()
    most = 0
    rivals = [v for v in comparison.ranked if v in comparison.best_per_model and v.model != answer.model.model]
    if not answer.people:  # A model without concepts can only weigh answers, which would compare two policies.
        rivals = [rival for rival in rivals if not rival.no_concepts]
    for variant in (answer.model, *rivals[:_MOST_RIVALS]):
        curve = answer.curve(variant)
        if len(curve):
            width = 2.6 if variant is answer.model else 1.1
            axes.plot(curve, color=colour(variant.model), label=variant.model, linewidth=width, zorder=1 + width)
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
    figure.legend(loc="outside lower center", ncols=3, fontsize=8.5)
    return figure
