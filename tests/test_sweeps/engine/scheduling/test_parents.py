"""`train.start_from`: a run that begins with another's weights."""

import shlex
import shutil
from dataclasses import replace

import pytest
import torch

import analysis
import cbmcore
from cbmcore import UserError
from cbmcore.parents import load_parent
from cbmcore.training.config import RunConfig
from cbmcore.training.run import Run
from sweeps import Arm, Choice, LogUniform, Study
from sweeps.engine.planning.options import Options, assignments
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile

from support import Interrupted, blobs, interrupt_after, invoke, sweep_here

BASE = {"data.name": "table", "model.name": "cbm", "train.epochs": 6, "train.lr": 0.03, "eval.policies": ""}
IDLE = {"train.epochs": 1, "train.lr": 1e-12}
"""A child with these keys ends where its parent did."""
SEARCHED = Arm("first", search={"model.dropout": Choice(0, 0.3, 0.6, 0.9)}, winners=2)


def study(*arms, seeds=2, name="test", **keys):
    return Study("?", list(arms), BASE | keys, seeds, samples=4, name=name)


def replicates(out):
    return analysis.load(out).runs.query("role == 'replicate'").set_index(["arm", "seed"]).sort_index()


@pytest.fixture(scope="module")
def stored(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("parents") / "first"
    sweep_here(study(Arm("first", {"model.dropout": 0.2})), out, data=table)
    return out


def test_a_child_has_the_weights_and_the_settings_of_the_parent_with_its_seed(stored, table, tmp_path):
    arms = [Arm("child", IDLE | {"train.start_from": f"{stored}#first"}), Arm("fresh", IDLE)]
    sweep_here(study(*arms, seeds=3), tmp_path, data=table)
    parents, runs = replicates(stored).loc["first"], replicates(tmp_path)
    assert runs.parent["child"].tolist() == parents.run_id[[0, 1, 0]].tolist()
    assert runs.objective["child"][:2].tolist() == pytest.approx(parents.objective.tolist())
    assert runs.objective["fresh"].max() < parents.objective.min() - 0.2
    assert set(runs["model.dropout"]["child"]) == {0.2}


def test_an_id_covers_the_parent_and_not_its_path(stored, table, tmp_path):
    def run_id(address):
        plan = Plan(StudyFile("t", study(Arm("a", {"train.start_from": address}))), "smoke", Options(data=table), "")
        return plan.jobs.make(plan.points[0], {}, 0).run_id

    first, second = replicates(stored).run_id
    moved = shutil.copytree(stored, tmp_path / "moved")
    assert run_id(f"{stored}#first") == run_id(f"{moved}#first") == run_id(f"{stored}#{first[:6]}")
    assert len({run_id(f"{stored}#{first}"), run_id(f"{stored}#{second}"), run_id("")}) == 3


def test_a_search_chooses_among_its_parents_winners_and_resumes(table, tmp_path):
    child = Arm("second", {"train.start_from": "#first"} | IDLE, search={"train.weight_decay": LogUniform(0.01, 1)})
    both, totals = study(SEARCHED, child), set()
    with pytest.raises(Interrupted):
        sweep_here(both, tmp_path, data=table, before_each=interrupt_after(9), prune=False)
    resumed = sweep_here(both, tmp_path, data=table, before_each=lambda now: totals.add(now.total), prune=False)
    assert (len(resumed.trained), totals) == (5, {4 + 2 * 2 + 4 + 2})
    assert sweep_here(both, tmp_path, data=table, prune=False).trained == []

    runs = analysis.load(tmp_path).runs
    trials = runs.query("role == 'search'").sort_values("objective", ascending=False)
    two_best = set(trials.query("arm == 'first'")["model.dropout"][:2])
    assert set(trials.query("arm == 'second'")["model.dropout"]) == two_best
    winner = replicates(tmp_path).loc["second"]
    assert set(winner["model.dropout"]) == {trials.query("arm == 'second'")["model.dropout"].iloc[0]}
    assert winner.objective.tolist() == pytest.approx(runs.set_index("run_id").objective[winner.parent].tolist())
    assert "test/search_effects" in analysis.figures(analysis.load(tmp_path))


def test_without_a_search_each_config_of_the_parent_has_a_child(table, tmp_path):
    both = study(SEARCHED, Arm("second", {"train.start_from": "#first"} | IDLE), seeds=1)
    totals = set()
    grid = {"model.concept_weight": [0.1, 1]}
    sweep_here(both, tmp_path, data=table, grid=grid, before_each=lambda now: totals.add(now.total), prune=False)
    runs = replicates(tmp_path)
    assert totals == {2 * (4 + 2 + 2)}
    assert sorted(runs.parent["second"]) == sorted(runs.run_id["first"])
    assert analysis.load(tmp_path).table().to_frame().Model.nunique() == 8


def test_each_fold_starts_from_the_winner_of_its_own_fold(table, tmp_path):
    arms = [replace(SEARCHED, winners=1, samples=2), Arm("second", {"train.start_from": "#first"} | IDLE)]
    sweep_here(study(*arms, **{"data.folds": 3}), tmp_path, data=table)
    runs = replicates(tmp_path)
    assert runs.parent["second"].tolist() == runs.run_id["first"].tolist()
    assert runs["model.dropout"]["second"].tolist() == runs["model.dropout"]["first"].tolist()
    assert analysis.load(tmp_path).table().to_frame()["Accuracy (%) n"].tolist() == [3, 3]


def test_a_child_is_run_alone_only_once_its_parent_is_finished(table, tmp_path):
    both = study(Arm("first"), Arm("second", {"train.start_from": "#first"}))
    with pytest.raises(UserError, match="starts from first, which isn't finished"):
        sweep_here(both, tmp_path, data=table, arms=("second",))
    sweep_here(both, tmp_path, data=table, arms=("first",), keep="none")
    assert len(sweep_here(both, tmp_path, data=table, arms=("second",), pinned={"train.epochs": 1}).trained) == 2
    assert sweep_here(both, tmp_path, data=table, arms=("first",)).trained == []
    assert replicates(tmp_path).epochs.tolist() == [6, 6, 1, 1]


def test_a_childs_command_repeats_it(table, tmp_path):
    both = study(Arm("first"), Arm("second", {"train.start_from": "#first"}))
    file = StudyFile("test", both, argument="test")
    sweep_here(file, tmp_path / "a", data=table)
    row = replicates(tmp_path / "a").loc["second", 1]
    pinned = assignments([word for word in shlex.split(row.command) if "=" in word], "")
    again = sweep_here(file, tmp_path / "b", data=table, arms=("second",), pinned=pinned, first_seed=1, seeds=1)
    assert again.trained == [row.run_id]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"data.split_seed": 1}, r"was trained on \d+ of this run's validation rows"),
        ({"data.resample": True}, r"was trained on \d+ of this run's validation rows"),
        ({"data.folds": 3}, r"trained or tuned on [1-9]\d+ of its test rows"),
        ({"model.head_hidden": 7}, "its model.head_hidden is 0, not 7"),
        ({"model.top_k": 4}, "it has 8 concepts, not 4"),
        ({"data.max_classes": 4}, "its classes are"),
        ({"train.start_from": "nowhere#first"}, "holds no finished runs"),
        ({"train.start_from": "#frist"}, "Did you mean 'first'"),
        ({"train.start_from": "#child"}, "must come before it"),
    ],
)
@pytest.mark.parametrize("is_stored", [True, False])
def test_a_parent_that_does_not_fit_is_refused_before_any_work(keys, words, is_stored, stored, table, tmp_path):
    child = Arm("child", {"train.start_from": f"{stored}#first" if is_stored else "#first"} | keys)
    with pytest.raises(UserError, match=words):
        sweep_here(study(Arm("first"), child), tmp_path, data=table)
    assert not list(tmp_path.iterdir())


def test_a_parent_without_weights_is_refused(table, tmp_path):
    sweep_here(study(Arm("first")), tmp_path / "a", data=table, keep="none")
    with pytest.raises(UserError, match="kept no weights"):
        sweep_here(study(Arm("b", {"train.start_from": f"{tmp_path / 'a'}#first"})), tmp_path / "b", data=table)


def test_what_a_grandparent_has_seen_counts_too(stored, table, tmp_path):
    blobs(seed=1).to_csv(tmp_path / "other.csv", index=False)
    middle = study(Arm("middle", {"train.start_from": f"{stored}#first"}), seeds=1)
    sweep_here(middle, tmp_path / "middle", data=tmp_path / "other.csv")
    config = {"data.name": "table", "train.start_from": f"{tmp_path / 'middle'}#middle"}
    assert cbmcore.train(config, table).inherited_exposure is not None
    with pytest.raises(UserError, match="was trained on"):
        cbmcore.train(config | {"data.split_seed": 1}, table)


def test_clean_keeps_a_parent_while_a_child_in_another_store_needs_it(stored, table, tmp_path):
    first = shutil.copytree(stored, tmp_path / "first", ignore=shutil.ignore_patterns("children"))
    needed, other = replicates(first).run_id
    sweep_here(study(Arm("child", {"train.start_from": f"{first}#{needed}"})), tmp_path / "child", data=table)
    sweep_here(study(Arm("first", {"model.dropout": 0.5})), first, data=table)
    invoke("clean", first, "--delete")
    assert [(first / f"weights/{run_id}.safetensors").exists() for run_id in (needed, other)] == [True, False]
    sweep_here(study(Arm("child")), tmp_path / "child", data=table)
    invoke("clean", first, "--delete")
    assert not (first / f"weights/{needed}.safetensors").exists()


def test_fine_tuning_begins_with_the_predictions_of_the_frozen_run(tmp_path):
    """Even a backbone with random weights must be the very one whose features the head was trained on."""
    images = {"data.name": "toy_birds", "data.samples": 240, "data.max_classes": 4, "backbone.image_size": 32}
    keys = images | {"backbone.name": "resnet10t", "backbone.pretrained": False, "backbone.frozen": True}
    child = Arm("tuned", {"train.start_from": "#frozen", "backbone.frozen": False, "train.epochs": 1})
    sweep_here(study(Arm("frozen"), child, seeds=1, **keys), tmp_path)
    frozen, tuned = (cbmcore.open_run(tmp_path, run_id) for run_id in replicates(tmp_path).run_id)
    parent = load_parent(f"{tmp_path}#{replicates(tmp_path).run_id['frozen', 0]}")
    at_its_start = Run(RunConfig.parse(tuned.config.dotted()), tuned.dataset, parent=parent)
    torch.testing.assert_close(at_its_start.observe("val").output(), frozen.observe("val").output(), atol=0.02, rtol=0)

    before, after = (run.network.backbone.state_dict() for run in (at_its_start, tuned))
    assert not torch.equal(*(next(iter(tensors.values())) for tensors in (before, after)))
    exported = cbmcore.Predictor(cbmcore.export(tmp_path, tmp_path / "model", run=replicates(tmp_path).run_id.iloc[1]))
    assert exported.deployed.blueprint.standardised_width == 512
