import json
from dataclasses import replace

import numpy as np
import pytest

import analysis
import cbmcore
from analysis.leaderboard import views
from analysis.leaderboard.__main__ import page
from analysis.leaderboard.board import Board, boards, mean_ranks
from analysis.leaderboard.scores import AXES, REFERENCES, SHIPPED, Entrant, Scores, Setting, scores_of
from analysis.report import command as report
from cbmcore.built_in import MODELS
from cbmcore.config.registry import is_builtin
from sweeps import Arm, Study
from sweeps.benchmark import PROTOCOL, TASKS, benchmark_of
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile, find_study
from sweeps.engine.scheduling.schedule import State

from support import ROOT, blobs, sweep_here

BUILT_IN = {name for name, model in MODELS.entries.items() if is_builtin(model)} - {"probe"}  # It is a reference.
ROWS, UNCORRECTABLE = {*BUILT_IN, "evidence shut"}, {"vanilla", "label_free", "sparse"}
SETTING = Setting("benchmark 1", "quick", "abc", "resnet", "3 epochs", 6, "full_score", "random")


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    """In two parts, as a user with little time would run it."""
    out = tmp_path_factory.mktemp("benchmark")
    first = sweep_here("benchmark", out, arms=("cbm",))
    rest = sweep_here("benchmark", out, arms=("toy birds",))
    assert first.trained
    assert set(first.trained).isdisjoint(rest.trained)
    return analysis.load(out), rest.plan.notes


@pytest.mark.slow
def test_every_model_gets_every_axis_or_a_reason(smoke):
    entrants = {entrant.model: entrant for entrant in scores_of(smoke[0]).entrants}
    assert entrants.keys() == ROWS
    axes = AXES.keys() - {"bypass", "corrected_bypass"}  # Those need 30 test samples.
    assert {name for name, e in entrants.items() if e.scores.keys() != axes} == UNCORRECTABLE
    assert all(entrants[name].absent for name in UNCORRECTABLE)
    assert len({entrant.setting for entrant in entrants.values() if entrant.setting}) == 1
    assert entrants["cbm"].references.keys() == REFERENCES.keys()
    assert "cctp:group" in set(entrants["cbm"].tried) - set(entrants["cem"].tried)


@pytest.mark.slow
def test_the_search_selects_on_what_is_ranked(smoke):
    runs = smoke[0].runs
    assert set(runs.objective_name[runs["model.name"] != "vanilla"]) == {"correction_auc@random:group"}
    assert set(runs.objective_name[runs["model.name"] == "vanilla"]) == {"accuracy"}


@pytest.mark.slow
def test_the_table_names_the_policy_that_won_and_says_when_errors_never_halve(smoke):
    metrics = smoke[0].metrics.copy()
    metrics.loc[metrics.metric == "tried@prefix:group", "value"] = 2.0
    metrics.loc[metrics.metric == "questions_to_halve", "value"] = 1.25
    results = replace(smoke[0], metrics=metrics[metrics.metric != "erring_questions_to_halve"])
    table = views.leaderboard_of(results)[0][-1].cells
    row = table[table.Model.str.startswith("evidence shut")].iloc[0]
    assert (row["Best policy"], str(row["Questions"]), row["Questions, with errors"]) == ("prefix", "1.25", "never")


@pytest.mark.slow
def test_results_of_protocol_1_report_alone_and_say_what_to_do(smoke, tmp_path, monkeypatch):
    shipped = tmp_path / "shipped.json"
    shipped.write_text(scores_of(smoke[0]).to_json())
    monkeypatch.setattr(views, "SHIPPED", shipped)
    study = replace(benchmark_of("cbm"), protocol="benchmark 1", objective="full_score")
    sweep_here(study, tmp_path / "out", pinned={"eval.metrics": "ctl", "eval.validate_policies": True})
    artefacts, notices = views.leaderboard_of(analysis.load(tmp_path / "out"))
    assert list(artefacts[-1].cells.Model) == ["cbm †", *REFERENCES.values()]
    assert "protocol is benchmark 1, not benchmark 2" in notices[0]
    assert "command again" in notices[0]
    assert report.main([str(tmp_path / "out")]) == 0


def test_a_task_that_cannot_be_downloaded_is_left_out_if_it_is_not_there(tmp_path):
    options = Options(arms=("cbm on birds200", "cbm on cebab"), dry_run=True, pinned={"backbone.name": "resnet18"})
    plan = Plan(find_study("benchmark"), "quick", options, "")
    assert [arm.name for arm in plan.arms] == ["cbm on cebab"]
    assert "birds200/dataset.yaml" in plan.left_out["cbm on birds200"]


@pytest.mark.parametrize(("flags", "reason"), [({}, ""), ({"samples": 2}, "its search budget is 2, not 1")])
@pytest.mark.slow
def test_a_new_model_stands_beside_the_shipped_ones_only_under_their_setting(
    flags, reason, smoke, tmp_path, monkeypatch
):
    shipped = tmp_path / "shipped.json"
    shipped.write_text(scores_of(smoke[0]).to_json())
    monkeypatch.setattr(views, "SHIPPED", shipped)
    cbmcore.register_model("mine")(Mine)
    schedule = sweep_here(benchmark_of("mine"), tmp_path / "out", **flags)
    assert {run.job.config["model.name"] for run in schedule.runs_in(State.SETTLED)} == {"mine"}
    artefacts, notices = views.leaderboard_of(analysis.load(tmp_path / "out"))
    models = {name.removesuffix(" †") for name in artefacts[-1].cells.Model} - {*REFERENCES.values()}
    assert models == ({"mine"} if reason else {"mine", *ROWS})
    assert any("aren't set beside mine" in notice and reason in notice for notice in notices) == bool(reason)
    if not reason:
        assert report.main([str(tmp_path / "out")]) == 0
        assert "mixcem" in (tmp_path / "out/report/leaderboard/tables/toy_birds.md").read_text()


def test_a_key_that_an_entrant_fixes_is_not_searched():
    def searched(config):
        return Plan(StudyFile("entry", benchmark_of("cbm", config)), "smoke", Options(), "").points[0].space.keys()

    assert searched({}) - searched({"model.concept_weight": 1}) == {"model.concept_weight"}


class Mine(MODELS["hybrid"]):
    pass


@pytest.mark.parametrize("change", [{"data": "x"}, {"encoder": "vit"}, {"protocol": "benchmark 2"}])
def test_other_data_or_another_encoder_or_protocol_is_never_mixed(change):
    shipped = Scores([entrant("cbm", 0.5, 0.5)], "", {})
    (board,), (notice,) = boards(
        Scores([replace(entrant("mine", 0.6, 0.6), setting=replace(SETTING, **change))], "", {}), shipped
    )
    assert [e.model for e in board.entrants] == ["mine"]
    assert f"its {next(iter(change))} is" in notice


def entrant(model, accuracy, area, spread=0.0):
    scores = {"accuracy": [accuracy - spread, accuracy, accuracy, accuracy + spread], "random_area": [area] * 4}
    return Entrant("task", model, SETTING, scores | {"bypass": [accuracy] * 4})


def test_shipping_keeps_only_the_other_tasks_of_the_same_protocol():
    old = [replace(entrant(model, 0.5, 0.5), task=task) for model, task in ("aa", "ab", "bb")]
    old.append(replace(old[0], task="c", setting=replace(SETTING, protocol="benchmark 0")))
    new = [replace(entrant("a", 0.9, 0.9), task="b"), Entrant("a", "a", absent="it wasn't run")]
    assert Scores(old, "", {}).updated_by(Scores(new, "", {})).entrants == [old[0], new[0]]


def test_the_front_and_the_ranks():
    entrants = [entrant("a", 0.9, 0.5), entrant("b", 0.8, 0.7), entrant("c", 0.8, 0.6), entrant("d", 0.1, 0.7)]
    board = Board("task", SETTING, entrants)
    assert [e.model for e in board.front()] == ["a", "b"]
    assert mean_ranks([board, board], "accuracy") == {
        "a": (1, 1, 1),
        "b": (2.5, 2, 3),
        "c": (2.5, 2, 3),
        "d": (4, 4, 4),
    }
    assert mean_ranks([board], "bypass")["d"].mean == 1
    swapped = Board("other", SETTING, [entrant("a", 0.1, 0), entrant("d", 0.9, 0)])
    assert mean_ranks([board, swapped], "accuracy") == dict.fromkeys("ad", (1.5, 1.5, 1.5))  # Other seeds would agree.
    close = Board("task", SETTING, [entrant("a", 0.51, 0, spread=0.1), entrant("b", 0.5, 0, spread=0.1)])
    assert mean_ranks([close], "accuracy")["a"] == (1, 1, 2)


@pytest.mark.parametrize(("ceiling", "is_shown"), [(1.0, False), (0.9, True)])
def test_bypass_is_left_out_where_the_concepts_give_the_class(ceiling, is_shown):
    row = replace(entrant("a", 0.8, 0.9), references={"concepts": ceiling}, test_samples=100)
    board = Board("task", SETTING, [row])
    table = list(views.artefacts([board]))[-1]
    assert ("Bypass" in table.cells) == bool(mean_ranks([board], "bypass")) == is_shown
    assert ("concepts give the class" in table.caption) != is_shown


def test_the_manuals_leaderboard_is_that_of_the_shipped_results():
    scores = Scores.read()
    assert (ROOT / "docs/leaderboard.md").read_text("utf-8") == page(scores)
    assert SHIPPED.stat().st_size < 2e6
    assert json.loads(SHIPPED.read_text())["versions"]["torch"]
    tasks = TASKS["quick"]
    assert {(e.task, e.model) for e in scores.entrants} == {(task, name) for task in tasks for name in ROWS}
    for entrant in scores.entrants:
        expected = AXES.keys() - {"noisy_area"} if entrant.task == "cebab" else AXES.keys()
        assert entrant.absent or entrant.scores.keys() == expected
        assert all(len(values) == 4 for values in entrant.scores.values())
        assert entrant.setting is None or (entrant.setting.protocol, entrant.setting.search_budget) == (PROTOCOL, 8)


def test_the_shipped_results_are_on_the_data_that_the_benchmark_reads(real_data):
    options = Options(data=real_data, arms=("cbm on cub", "cbm on cub quarter"), dry_run=True)
    study = find_study("benchmark").study
    plan = Plan(StudyFile("benchmark", study), "quick", options.changed(pinned={"backbone.name": "resnet18"}), "")
    fingerprints = {setup.dataset.fingerprint for setup in plan.setups() if not setup.dataset.test_noise}
    assert fingerprints == {e.setting.data for e in Scores.read().entrants if e.setting and e.task.startswith("cub")}


def test_a_model_that_does_not_suit_the_data_is_left_out_only_where_the_arm_allows_it(tmp_path):
    table = tmp_path / "t.csv"
    blobs().assign(**{"concept:size": np.linspace(0.5, 9, 600)}).to_csv(table, index=False)

    def plan(if_suited):
        arms = [Arm(name, {"model.name": name}, if_suited=if_suited) for name in ("cem", "cbm")]
        return Plan(StudyFile("test", Study("?", arms, {"data.name": "table"})), "smoke", Options(data=table), "")

    assert [arm.name for arm in plan(True).arms] == ["cbm"]
    assert "continuous: size" in plan(True).left_out["cem"]
    with pytest.raises(cbmcore.UserError, match="binary and categorical concepts only"):
        plan(False)
