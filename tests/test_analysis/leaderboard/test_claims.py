"""The leaderboard's ranks and sentences, on entrants whose true skill is known."""

from dataclasses import replace

import numpy as np
import pytest

from analysis.leaderboard import verdicts, views
from analysis.leaderboard.board import Board, boards
from analysis.leaderboard.entrants import Entrant, Entries, Score, Setting
from analysis.leaderboard.ranks import mean_ranks, ranks_on_one_task
from analysis.leaderboard.shipped import read_shipped, to_parquet, updated
from cbmcore.store.record import ModelKind

SETTING = Setting("benchmark 3", "quick", "abc", "resnet", "3 epochs", 6, "area_score", "random")
AXES = ("after_1", "after_4", "accuracy", "area", "bypass")


def entrant(model, skill, kind=ModelKind.BOTTLENECK, samples=400, seed=0, **fields):
    """Its seeds agree on every sample, as they nearly do on frozen features. So only the samples make it uncertain."""
    is_right = (np.random.default_rng([seed, *model.encode()]).random(samples) < skill).astype(np.float32)
    score = Score(dict.fromkeys(range(4), float(is_right.mean())), is_right)
    subjects = np.arange(samples, dtype=np.int32)
    plain = Entrant("task", model, str(kind), SETTING, "pixels", dict.fromkeys(AXES, score), subjects, "people")
    return replace(plain, **{"references": {"probe_accuracy": 0.8}} | fields)


def control(skill, **fields):
    return entrant("probe", skill, ModelKind.CONTROL, **fields)


def board(*entrants, task="task"):
    return Board(task, SETTING, list(entrants))


def test_a_ranks_interval_covers_the_true_rank_though_the_seeds_agree():
    skills = [0.82, 0.81, 0.8, 0.79, 0.5]
    covered = []
    for seed in range(40):
        ranks = ranks_on_one_task([entrant(f"m{i}", skill, seed=seed) for i, skill in enumerate(skills)], "area")
        covered += [rank.low <= true <= rank.high for true, rank in enumerate(ranks, 1)]
        assert ranks[-1] == (5, 5, 5)
    assert np.mean(covered) >= 0.95


def test_each_kind_is_ranked_apart_with_the_control_and_without_the_handicapped():
    side = entrant("side", 0.99, ModelKind.SIDE_CHANNEL)
    first = board(control(0.7), entrant("a", 0.9), entrant("b", 0.4), entrant("small", 0.2), side)
    second = board(control(0.7), entrant("a", 0.4), entrant("b", 0.9), entrant("small", 0.2, handicap="tiny"), side)
    assert mean_ranks([first, second], "area", ModelKind.BOTTLENECK) == dict.fromkeys(("probe", "a", "b"), (2, 2, 2))
    assert mean_ranks([first, second], "area", ModelKind.SIDE_CHANNEL) == {"side": (1, 1, 1), "probe": (2, 2, 2)}
    bottlenecks, side_channels = views.overviews([first, replace(second, task="other")])
    assert list(bottlenecks.cells.iloc[-1][["Model", "Mean rank"]]) == ["small", "no rank"]
    assert "No rank for small: tiny." in bottlenecks.caption
    assert list(side_channels.cells.Model) == ["side", "probe, the control"]


def test_models_as_good_as_the_control_are_seldom_called_better_or_worse():
    def false_claims(seed):
        equals = [entrant(f"m{i}", 0.8, seed=seed) for i in range(8)]
        return any(lead.bold for lead in board(control(0.8, seed=seed), *equals).leads("area").values())

    assert sum(map(false_claims, range(60))) <= 5


def test_the_page_says_where_a_model_beats_the_control_and_where_it_does_not():
    skills = {"won": 0.95, "tied": 0.8, "lost": 0.6}
    tasks = [board(control(0.8), entrant("ours", skill), task=task) for task, skill in skills.items()]
    assert next(verdicts.of_a_model(tasks, "ours")) == (
        "After four real answers, it beats the control on won; it isn't significantly different from the control on "
        "tied; it is behind the control on lost."
    )
    assert next(verdicts.of_a_model(tasks[1:], "ours")).endswith("It beats the control on no task.")
    won, _, lost = (verdicts.of_a_task(task, "area") for task in tasks)
    assert "ours is significantly ahead of the control, and no model is significantly behind it" in won
    assert "no model is significantly ahead of the control, and ours is significantly behind it" in lost
    (overview,) = views.overviews(tasks)
    marks = overview.cells.set_index("Model").loc["ours", list(skills)].str[-1]
    assert [mark if mark in "▲▼" else "" for mark in marks] == ["▲", "", "▼"]


def test_one_target_serves_all_so_an_accurate_model_needs_fewer_questions():
    curves = {"accurate": [0.89, 0.9, 0.9, 0.91, 0.91], "poor": [0.5, 0.8, 0.85, 0.88, 0.89, 0.95], "stuck": [0.5] * 5}
    models = [entrant(model, 0.8, curve=curve) for model, curve in curves.items()]
    table, _ = views.task_tables(board(control(0.8, curve=[0.8, 0.85, 0.87, 0.88, 0.9]), *models))
    questions = table.cells.set_index("Model")["Questions to 90.0%"]
    assert list(questions[["probe, the control", *curves]]) == [4, 1, 5, "never"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"fingerprint": "the makers' pixels", "references": {"probe_accuracy": 0.809}}, ""),
        ({"fingerprint": "blurred", "references": {"probe_accuracy": 0.789}}, "a linear probe has 78.9% on its inputs"),
        ({"setting": replace(SETTING, samples="x")}, "its samples have other names"),
        ({"setting": replace(SETTING, encoder="vit")}, "its encoder is vit, not resnet"),
        ({"setting": replace(SETTING, protocol="benchmark 2"), "task": "cub"}, "run the same `cbmsweep run` command"),
    ],
)
def test_other_pixels_stand_beside_the_shipped_ones_only_with_the_same_samples_and_probe(change, reason):
    shipped = Entries([control(0.8), entrant("cbm", 0.8)], "", {})
    (found,), notices = boards(Entries([replace(entrant("mine", 0.8), **change)], "", {}), shipped)
    assert [e.model for e in found.entrants] == (["mine"] if reason else ["mine", "probe", "cbm"])
    assert [reason in notice for notice in notices] == ([True] if reason else [])


@pytest.mark.parametrize(("ceiling", "is_shown"), [(1.0, False), (0.9, True)])
def test_bypass_is_left_out_where_the_concepts_give_the_class(ceiling, is_shown):
    _, table = views.task_tables(board(entrant("a", 0.8, references={"concepts_accuracy": ceiling})))
    assert ("Bypass" in table.cells) == is_shown
    assert ("concepts give the class" in table.caption) != is_shown


def test_shipping_loses_nothing_and_keeps_only_the_other_tasks_of_the_same_protocol(tmp_path):
    old = [entrant(model, 0.5, task=task) for model, task in ("aa", "ab", "bb")]
    old.append(entrant("a", 0.5, task="c", setting=replace(SETTING, protocol="benchmark 0")))
    new = [entrant("a", 0.9, task="b", curve=[0.5, 0.75]), Entrant("a", "a", absent="it wasn't run")]
    entries = updated(Entries(old, "", {}), Entries(new, "cbmsweep run", {"torch": "2"}))
    assert entries.entrants == [old[0], new[0]]
    (tmp_path / "shipped.parquet").write_bytes(to_parquet(entries))
    again = read_shipped(tmp_path / "shipped.parquet")
    np.testing.assert_equal([vars(e) for e in again.entrants], [vars(e) for e in entries.entrants])
    assert (again.command, again.versions) == ("cbmsweep run", {"torch": "2"})
