"""The `score` command."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from analysis.stats.cells import Cell
from analysis.stats.uncertainty import SampleScores, over_seeds_and_samples
from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError
from cbmcore.exporting.model_card import SCORE_TITLES
from cbmcore.exporting.outside_data import EffectOfAnswers, OutsideScores, score_export
from cbmcore.exporting.predictor import Predictor
from sweeps.engine.commands.display import say, show_table

_MEANS_OVER_CLASSES = ("balanced_accuracy", "macro_f1", "auroc")


def score_model(folder: Path, data: Path, keys: dict[str, Any]) -> None:
    if strangers := [key for key in keys if not key.startswith("data.")]:
        raise UserError(f"--set {strangers[0]} has no effect here. This command takes data.* keys.")
    model = Predictor(folder)
    found, own_test = score_export(model, data, keys), model.description["test_scores"]
    for note in (*found.dataset.notes, *found.dataset.cautions):
        say(f"Note: {note}")
    rows = [
        (title, cell_of(found, name), f"{100 * own_test[name]:.1f}" if name in own_test else "")
        for name, title in SCORE_TITLES.items()
        if name in found.measurements or name in own_test
    ]
    show_table(
        ["score, %", f"these {len(found.dataset):,} rows", f"its {own_test.get('samples', 0):,.0f} test rows"], rows
    )
    say("Brackets hold 95% intervals.")
    if "misses" in found.measurements:
        misses, alarms = (found.measurements[name].value for name in ("misses", "false_alarms"))
        positive = model.description["operating_point"]["positive"]
        say(f"At its stored operating point it misses {misses:.0f} “{positive}”, with {alarms:.0f} false alarms.")
    if found.answers:
        assert found.dataset.groups is not None
        say(answers_verdict(found.answers, found.dataset.groups))
    if 0 < (known := found.dataset.known_on_test) < 0.995:
        say(f"Only known concepts are corrected: {known:.0%} of them.")
    say(f"{found.unfamiliar:,} of the rows are unfamiliar to it. They are scored by its best guess.")


def answers_verdict(effect: EffectOfAnswers, groups: Array) -> str:
    """Say whether the table's concept columns helped, when they are given to the model as a person's answers."""
    change = over_seeds_and_samples([SampleScores(effect.after - effect.before, groups)])
    change = replace(change, least_variance=1 / change.groups**2)
    low, high = change.mean - change.half_width, change.mean + change.half_width
    verdict = "helped" if low > 0 else "did harm" if high < 0 else "made no significant difference"
    before, after = np.nanmean(effect.before), np.nanmean(effect.after)
    return (
        f"The table's answers {verdict}: on the {np.isfinite(effect.after).sum():,} rows that have any, accuracy goes "
        f"from {before:.1%} to {after:.1%}, a change of {100 * change.mean:+.1f} points ({100 * low:+.1f} to "
        f"{100 * high:+.1f})."
    )


def cell_of(found: OutsideScores, metric: str) -> Cell | str:
    measurement, dataset = found.measurements.get(metric), found.dataset
    if measurement is None or measurement.scores is None:
        return "n/a"
    assert dataset.groups is not None
    scores, worth = SampleScores(measurement.scores().double().cpu().numpy(), dataset.groups), np.inf
    if metric in _MEANS_OVER_CLASSES:
        counts = np.unique(dataset.labels, return_counts=True)[1]
        worth = len(counts) ** 2 / (1 / counts).sum()
    is_rate = not metric.endswith("r2")
    return Cell(
        {"": measurement.value}, scores_of=lambda _: scores, is_rate=is_rate, most_samples=worth, shows_interval=True
    )
