import json
from dataclasses import replace

import numpy as np
import pytest

import analysis
import cbmcore
from analysis import report
from analysis.leaderboard import views
from analysis.leaderboard.__main__ import page
from analysis.leaderboard.board import Board, boards, mean_ranks
from analysis.leaderboard.scores import AXES, SHIPPED, Entrant, Scores, Setting, scores_of
from cbmcore.base.registry import is_builtin
from cbmcore.built_in import MODELS
from sweeps import Arm, Study
from sweeps.benchmark import PROTOCOL, TASKS, benchmark_of
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile, find_study
from sweeps.engine.scheduling.schedule import State

from support import ROOT, blobs, sweep_here

BUILT_IN = {name for name, model in MODELS.entries.items() if is_builtin(model)}
SETTING = Setting("benchmark 1", "quick", "abc", "resnet", "3 epochs", 6, "full_score", "random")


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    """In two parts, as a user with little time would run it."""
    out = tmp_path_factory.mktemp("benchmark")
    first = sweep_here("benchmark", out, arms=("cbm",))
    rest = sweep_here("benchmark", out, arms=("toy birds",))
    assert first.trained and set(first.trained).isdisjoint(rest.trained)
    return analysis.load(out), rest.plan.notes


def test_every_model_gets_every_axis_or_a_reason(smoke):
    results, notes = smoke
    entrants = {entrant.model: entrant for entrant in scores_of(results).entrants}
    assert entrants.keys() == BUILT_IN
    assert {name for name, e in entrants.items() if e.scores.keys() != AXES.keys()} == {
        "vanilla",
        "label_free",
        "sparse",
    }
    assert all(entrants[name].absent for name in ("vanilla", "label_free", "sparse"))
    assert len({entrant.setting for entrant in entrants.values() if entrant.setting}) == 1
    assert any(note.startswith("cctp:group is left out for cem") and "isn't linear" in note for note in notes)
    areas = results.table(["cem on toy birds", "cbm on toy birds"], policy="cctp:group", where={"data.test_noise": 0})
    assert [cell == "n/a" for cell in areas.cells.iloc[:, 1]] == [True, False]


def test_a_models_policy_is_its_best_on_validation_whatever_the_test_split_says(smoke):
    results, _ = smoke
    for policy in ("prefix:group", "confidence:group"):
        metrics = results.metrics.copy()
        is_its = metrics.metric == f"correction_auc@{policy}"
        metrics.loc[is_its, "value"] = np.where(metrics.split[is_its] == "val", 2.0, -1.0)
        (cbm,) = [e for e in scores_of(replace(results, metrics=metrics)).entrants if e.model == "cbm"]
        assert (cbm.policy, cbm.scores["best_area"]) == (policy, [-1])


@pytest.mark.parametrize(("flags", "reason"), [({}, ""), ({"samples": 2}, "its search budget is 2, not 1")])
def test_a_new_model_stands_beside_the_shipped_ones_only_under_their_setting(
    flags, reason, smoke, tmp_path, monkeypatch
):
    (shipped := tmp_path / "shipped.json").write_text(scores_of(smoke[0]).to_json())
    monkeypatch.setattr(views, "SHIPPED", shipped)
    cbmcore.register_model("mine")(Mine)
    schedule = sweep_here(benchmark_of("mine"), tmp_path / "out", **flags)
    assert {run.job.config["model.name"] for run in schedule.runs_in(State.SETTLED)} == {"mine"}
    artefacts, notices = views.leaderboard_of(analysis.load(tmp_path / "out"))
    models = {name.removesuffix(" †") for name in artefacts[-1].cells.Model}
    assert models == ({"mine"} if reason else {"mine", *BUILT_IN})
    assert any("aren't set beside mine" in notice and reason in notice for notice in notices) == bool(reason)
    if not reason:
        assert report.main([str(tmp_path / "out")]) == 0
        assert "mixcem" in (tmp_path / "out/report/leaderboard/tables/toy_birds.md").read_text()


class Mine(MODELS["hybrid"]):
    pass


@pytest.mark.parametrize("change", [{"data": "x"}, {"encoder": "vit"}, {"protocol": "benchmark 2"}])
def test_other_data_or_another_encoder_or_protocol_is_never_mixed(change):
    shipped = Scores([entrant("cbm", 0.5, 0.5)], "", {})
    (board,), (notice,) = boards(
        Scores([replace(entrant("mine", 0.6, 0.6), setting=replace(SETTING, **change))], "", {}), shipped
    )
    assert [e.model for e in board.entrants] == ["mine"] and f"its {next(iter(change))} is" in notice


def entrant(model, accuracy, area, spread=0.0):
    scores = {"accuracy": [accuracy - spread, accuracy, accuracy + spread], "random_area": [area] * 3}
    return Entrant("task", model, SETTING, scores | {"leakage": [accuracy] * 3})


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
    assert mean_ranks([board], "leakage")["d"].mean == 1
    swapped = Board("other", SETTING, [entrant("a", 0.1, 0), entrant("d", 0.9, 0)])
    assert mean_ranks([board, swapped], "accuracy") == dict.fromkeys("ad", (1.5, 1.5, 1.5))  # Other seeds would agree.
    close = Board("task", SETTING, [entrant("a", 0.51, 0, spread=0.1), entrant("b", 0.5, 0, spread=0.1)])
    assert mean_ranks([close], "accuracy")["a"] == (1, 1, 2)


def test_the_manuals_leaderboard_is_that_of_the_shipped_results():
    scores = Scores.read()
    assert (ROOT / "docs/leaderboard.md").read_text("utf-8") == page(scores)
    assert SHIPPED.stat().st_size < 2e6 and json.loads(SHIPPED.read_text())["versions"]["torch"]
    assert {(e.task, e.model) for e in scores.entrants} == {
        (task, name)
        for task in TASKS["quick"]
        for name in BUILT_IN
        if name != "evidence"  # As the manual says.
    }
    for own in scores.entrants:
        expected = AXES.keys() - {"noisy_area"} if own.task == "cebab" else AXES.keys()
        assert own.absent or own.scores.keys() == expected
        assert all(len(values) == 3 for values in own.scores.values())
        assert own.setting is None or (own.setting.protocol, own.setting.search_budget) == (PROTOCOL, 6)


def test_the_shipped_results_are_on_the_data_that_the_benchmark_reads(real_data):
    options = Options(data=real_data, arms=("cbm on cub", "cbm on cub quarter"), dry_run=True)
    study = find_study("benchmark").study
    plan = Plan(StudyFile("benchmark", study), "quick", replace(options, pinned={"backbone.name": "resnet18"}), "")
    fingerprints = {setup.dataset.fingerprint for setup in plan.setups() if not setup.dataset.test_noise}
    assert fingerprints == {e.setting.data for e in Scores.read().entrants if e.setting and e.task.startswith("cub")}


def test_a_model_that_does_not_suit_the_data_is_left_out_only_where_the_arm_allows_it(tmp_path):
    blobs().assign(size=np.linspace(0.5, 9, 600)).to_csv(table := tmp_path / "t.csv", index=False)

    def plan(if_suited):
        arms = [Arm(name, {"model.name": name}, if_suited=if_suited) for name in ("cem", "cbm")]
        return Plan(StudyFile("test", Study("?", arms, {"data.name": "table"})), "smoke", Options(data=table), "")

    assert [arm.name for arm in plan(True).arms] == ["cbm"] and "continuous: size" in plan(True).left_out["cem"]
    with pytest.raises(cbmcore.UserError, match="binary and categorical concepts only"):
        plan(False)
