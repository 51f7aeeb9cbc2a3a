"""What the searches found. Every figure here is on validation."""

import json
import math
from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, table
from analysis.render.plotting import DASHES, colour, legend, new_panels
from analysis.stats.cells import Absent
from analysis.stats.comparison import Comparison
from analysis.stats.importance import MIN_TRIALS, importance
from analysis.stats.variants import not_varied
from cbmcore.store.selection import Objective

_MOST_SEARCHES = 12
Searches = dict[str, pd.DataFrame]


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    groups = [
        trials.sort_values("trial")
        for _, trials in comparison.runs[comparison.runs.role == "search"].groupby(["arm", "search_id"])
    ]
    arms = [trials.arm.iloc[0] for trials in groups]
    searches = {
        arm if arms.count(arm) == 1 else f"{arm} {trials.search_id.iloc[0][:6]}": trials
        for arm, trials in zip(arms, groups, strict=True)
    }
    if not searches:
        return
    rows = []
    for name, trials in searches.items():
        done = trials[trials.status == "done"]
        keys = _keys(trials)
        ranks = _ranks(comparison, trials)
        chosen = pd.DataFrame({key: _varying(trials, key)[key] for key in keys}, index=ranks.index)
        shares = importance(chosen, ranks)
        best = comparison.unbeaten(trials).iloc[0] if len(done) else None
        rows += [
            {
                "Search": name,
                "Trials": len(trials),
                "Finished": len(done),
                "Key": key,
                "Best value": "" if best is None or key in not_varied(best.not_varied) else best[key],
            }
            | {"Importance (%)": Absent.NOT_APPLICABLE if shares is None else round(100 * shares[key])}
            for key in keys
        ]
    caption = (
        "A key's importance is its share of what a random forest explains of the trials' ranks; a pruned trial ranks "
        f"by how far it got. It needs {MIN_TRIALS} trials, is n/a with fewer, and is rough below a few dozen."
    )
    yield table(comparison, "search_importance", "Searched keys", caption, rows)

    shown = dict(list(searches.items())[:_MOST_SEARCHES])
    caption = (
        "Each trial's rank against each key; higher is better, and the other keys vary too. Hollow points were "
        "pruned, and rank by how far they got; those at 0 diverged or failed."
    )
    yield Plot("search_effects", "What each searched key did", caption, partial(_effects, comparison, shown))
    yield Plot(
        "search_progress",
        "Best so far",
        "The best validation objective against the epochs spent, pruned trials included.",
        partial(_progress, comparison, shown),
    )
    pareto = {name: trials for name, trials in shown.items() if len(comparison.objectives_of(trials)) == 2}
    if pareto:
        yield Plot(
            "pareto",
            "The Pareto front",
            "Finished trials, on validation. A line joins those that no other of their search beats on both "
            "objectives; each is rerun on fresh seeds.",
            partial(_pareto, comparison, pareto),
        )


def _keys(trials: pd.DataFrame) -> list[str]:
    return json.loads(trials.searched.iloc[0])


def _varying(trials: pd.DataFrame, key: str) -> pd.DataFrame:
    """Return the trials in which a key was chosen, and had an effect."""
    return trials[[key not in not_varied(column) for column in trials.not_varied]]


def _scale(objective: Objective) -> int:
    return 100 if objective.metric.in_percent else 1


def _axis_name(objective: Objective) -> str:
    return f"{objective.label} (%)" if objective.metric.in_percent else objective.label


def _ranks(comparison: Comparison, trials: pd.DataFrame) -> pd.Series:
    """Rank the trials from 0 to 100.

    A pruned trial has no final value, so trials rank by how far they got, and then by their value there.
    """
    sign = comparison.objectives_of(trials)[0].sign
    scored = trials[trials.status.isin(["done", "pruned"])]
    reached = [
        (math.inf, sign * trial.objective)
        if trial.status == "done"
        else max((int(step), sign * value) for step, value in json.loads(trial.rungs).items())
        for trial in scored.itertuples()
    ]
    return 100 * pd.Series(reached, scored.index, object).rank(pct=True)


def _effects(comparison: Comparison, searches: Searches) -> Figure:
    keys = list(dict.fromkeys(key for trials in searches.values() for key in _keys(trials)))
    figure, all_axes = new_panels(len(keys), height=2.5, sharey=True)
    for axes, key in zip(all_axes, keys, strict=True):
        having = {name: trials for name, trials in searches.items() if key in _keys(trials)}
        values = pd.concat([_varying(trials, key)[key] for trials in having.values()])
        is_number = pd.api.types.is_float_dtype(values) and values.notna().all()
        labels = sorted(set(map(str, values)))
        for place, (name, all_trials) in enumerate(having.items()):
            trials = _varying(all_trials, key)
            x = trials[key] if is_number else trials[key].map(lambda value, labels=labels: labels.index(str(value)))
            done = trials.status == "done"
            shade = colour(all_trials["model.name"].iloc[0])
            ranks = _ranks(comparison, all_trials).reindex(trials.index, fill_value=0)
            x = x if is_number else x + 0.1 * (place - (len(having) - 1) / 2)
            axes.plot(x[done], ranks[done], "o", color=shade, label=name)
            axes.plot(x[~done], ranks[~done], "o", color=shade, markerfacecolor="none", alpha=0.7)
        if not is_number:
            axes.set_xticks(range(len(labels)), labels, rotation=20, ha="right")
            axes.set_xlim(-0.5, len(labels) - 0.5)
        elif len(values) and 0 < 10 * values.min() < values.max():
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        axes.set_xlabel(key)
    figure.supylabel("Rank in its search (%)", fontsize="medium")
    return legend(figure)


def _progress(comparison: Comparison, searches: Searches) -> Figure:
    figure, (axes,) = new_panels(1, height=2.6)
    for place, (name, trials) in enumerate(searches.items()):
        model = trials["model.name"].iloc[0]
        sign = comparison.objectives_of(trials)[0].sign
        earlier = sum(other["model.name"].iloc[0] == model for other in list(searches.values())[:place])
        best = sign * (sign * trials.objective.where(trials.status == "done")).cummax().ffill()
        axes.step(
            trials.epochs.fillna(0).cumsum(),
            _scale(comparison.objectives_of(trials)[0]) * best,
            where="post",
            marker=".",
            color=colour(model),
            linestyle=DASHES[earlier % 4],
            label=name,
        )
    axes.set(xlabel="Epochs spent", ylabel=f"Best {_axis_name(comparison.objectives_of(trials)[0])}")
    return legend(figure)


def _pareto(comparison: Comparison, searches: Searches) -> Figure:
    figure, (axes,) = new_panels(1)
    for name, trials in searches.items():
        done = trials[trials.status == "done"]
        best = comparison.unbeaten(trials)
        shade = colour(trials["model.name"].iloc[0])
        up, across = map(_scale, comparison.objectives_of(trials))
        axes.plot(across * done.objective_2, up * done.objective, "o", color=shade, alpha=0.35)
        axes.plot(across * best.objective_2, up * best.objective, "o-", color=shade, label=name)
    axes.set(
        ylabel=_axis_name(comparison.objectives_of(trials)[0]), xlabel=_axis_name(comparison.objectives_of(trials)[1])
    )
    return legend(figure)
