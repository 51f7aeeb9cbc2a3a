"""Searches on any metric, with real training and no Ray."""

import math

import pandas as pd
import pytest
import torch

import analysis
import cbmcore
from cbmcore import UserError
from sweeps import Arm, ByPreset, Choice, LogUniform, Study
from sweeps.cli.summary import summarise

from support import invoke, sweep_here

BASE = {"data.name": "table", "model.name": "cbm", "train.epochs": 9, "eval.policies": "prefix", "eval.metrics": ""}
RATES = Study(
    "?", [Arm("a", {"train.lr": 0.05}, search={"train.lr": LogUniform(1e-5, 0.05)})], BASE, seeds=1, samples=5
)


def searched(table, out, objective, study=RATES, **options):
    """The trials, and whether the winner is the highest or the lowest of them."""
    sweep_here(study, out, data=table, objective=(objective,), **options)
    runs = analysis.load(out).runs
    trials = runs[runs.role == "search"]
    (winner,) = runs.config_id[runs.role == "replicate"]
    assert "diverged" not in set(runs.status)
    assert trials.objective.nunique() > 1
    value = trials.objective[trials.config_id == winner].iloc[0]
    return trials, {trials.objective.max(): "highest", trials.objective.min(): "lowest"}[value]


def register_hit_rate(name, **facts):
    @cbmcore.register_metric(name, **facts)
    def hit_rate(seen, observe):
        return {name: seen.output().softmax(1).gather(1, seen.truth.target[:, None]).mean()}


@pytest.mark.parametrize("name", ["accuracy_top2", "urr_mine", "rmse_skill", "correction_auc_mine", "auroc"])
def test_a_users_metric_means_what_they_say_whatever_it_is_called(name, table, tmp_path):
    register_hit_rate(name)
    trials, winner = searched(table, tmp_path, name)
    assert winner == "highest"
    assert set(trials.status) == {"done"}
    results = analysis.load(tmp_path)
    tables, (run_id,) = analysis.tables(results), results.runs.run_id[results.runs.role == "replicate"]
    seen = cbmcore.open_run(tmp_path, run_id).observe("test")
    expected = seen.output().softmax(1)[torch.arange(len(seen)), seen.truth.target].mean().item()
    assert tables["test/own_metrics"][name].item() == pytest.approx(expected)
    assert tables["test/best"]["Selection score"].item() < 1
    assert not results.metrics.duplicated(["run_id", "split", "metric", "level"]).any()


def test_the_facts_given_to_register_metric_decide_direction_unit_pruning_and_needs(table, tmp_path):
    register_hit_rate("miss", higher_is_better=False, unit="fraction", each_epoch=True, needs=["concepts"])
    study = Study("?", [Arm("a", search=RATES.arms[0].search)], BASE, seeds=1, samples=8)
    trials, winner = searched(table, tmp_path, "miss", study)
    assert winner == "lowest"
    assert "pruned" in set(trials.status)
    assert analysis.tables(analysis.load(tmp_path))["test/own_metrics"]["miss (%)"].item() > 5
    with pytest.raises(UserError, match="can't be searched on miss: it predicts no concepts"):
        sweep_here(study, tmp_path, data=table, objective=("miss",), pinned={"model.name": "vanilla"})
    with pytest.raises(UserError, match="Did you mean 'concepts'"):
        cbmcore.register_metric("other", needs=["concept"])


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ("min:accuracy", "lowest"),
        ("max:concept_brier", "highest"),
        ("concept_brier", "lowest"),
        ("correction_auc@prefix", "highest"),
        ("correction_auc@random:group", "highest"),
        ("auroc", "highest"),
        ("average_precision", "highest"),
        ("balanced_accuracy", "highest"),
        ("task_ece", "lowest"),
        ("concept_macro_f1", "highest"),
    ],
)
def test_built_in_objectives_and_their_directions(objective, expected, table, tmp_path):
    assert searched(table, tmp_path, objective, prune=False)[1] == expected


def test_the_random_sampler_ignores_results_and_no_prune_finishes_every_trial(table, tmp_path):
    def proposals(sampler, sign):
        """The same search, on a metric that rises or falls with the learning rate."""
        signs[:] = [sign]
        trials, _ = searched(table, tmp_path / f"{sampler}{sign}", "signed", samples=8, sampler=sampler, prune=False)
        assert set(trials.epochs) == {9}
        return trials.sort_values("trial")["train.lr"].tolist()

    signs = []

    class Hidden:  # From the key of the metric's code, so that both directions are one search.
        def __reduce_ex__(self, protocol):
            return "hidden"

        sign = property(lambda self: signs[0])

    hidden = Hidden()

    @cbmcore.register_metric("signed", each_epoch=True)
    def signed(seen, observe):
        return {"signed": hidden.sign * seen.state.abs().mean()}

    assert proposals("random", 1) == proposals("random", -1)
    rising, falling = proposals("tpe", 1), proposals("tpe", -1)
    assert rising[:4] == falling[:4]
    assert math.prod(rising[4:]) > math.prod(falling[4:])
    assert "pruned" in set(searched(table, tmp_path / "pruning", "score", samples=8)[0].status)


@pytest.mark.parametrize(
    ("keep", "roles"), [("all", {"search", "replicate"}), ("replicates", {"replicate"}), ("none", set())]
)
def test_keep_decides_whose_weights_stay(keep, roles, table, tmp_path):
    sweep_here(RATES, tmp_path, data=table, samples=2, prune=False, keep=keep)
    runs = analysis.load(tmp_path).runs
    assert {file.stem for file in tmp_path.glob("weights/*")} == set(runs.run_id[runs.role.isin(roles)])
    assert ("kept no weights" in invoke("evaluate", tmp_path, "--metric", "cka")) == (keep == "none")


def test_the_exit_status_is_1_if_trials_finish_and_every_replicate_diverges(table, tmp_path, capsys):
    @cbmcore.register_loss("only_for_trials")
    def only_for_trials(model, state, batch):
        return state.sum() * (math.nan if list((tmp_path / "runs").glob("*"))[1:] else 0)

    pinned = {"model.extra_loss": "only_for_trials"}
    schedule = sweep_here(RATES, tmp_path, data=table, samples=2, prune=False, pinned=pinned)
    assert pd.read_parquet(tmp_path / "runs").groupby("role").status.agg(set).to_dict() == {
        "search": {"done"},
        "replicate": {"diverged"},
    }
    assert summarise(schedule, "out").exit_status == 1
    assert "No replicate of a finished" in capsys.readouterr().out


def test_by_preset_stands_for_any_value(table, tmp_path):
    arm = Arm(
        ByPreset("small", "b", "c"),
        grid={"model.dropout": [0, ByPreset(0.1, 0.2, 0.3)]},
        search={"train.lr": Choice(ByPreset(0.01, 1, 1)), "model.concept_weight": LogUniform(1, ByPreset(2, 3, 4))},
    )
    study = Study("?", [arm], BASE, seeds=1, samples=1, objective=ByPreset("accuracy", "score", "score"))
    sweep_here(study, tmp_path, data=table)
    runs = analysis.load(tmp_path).runs
    assert (set(runs.arm), set(runs.objective_name)) == ({"small"}, {"accuracy"})
    assert (set(runs["model.dropout"]), set(runs["train.lr"])) == ({0, 0.1}, {0.01})


def test_a_mistake_in_a_metric_does_not_cost_the_training(table, tmp_path):
    @cbmcore.register_metric("broken")
    def broken(seen, observe):
        raise KeyError("oops")

    study = Study("?", [Arm("a")], BASE, seeds=1)
    with pytest.raises(KeyError, match="oops"):
        sweep_here(study, tmp_path, data=table, pinned={"eval.metrics": "broken"})
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("cbmcore.training.loop.Trainer._epoch")
        sweep_here(study, tmp_path, data=table)
    assert analysis.load(tmp_path).runs[["status", "epochs"]].to_numpy().tolist() == [["done", 9]]
