"""Searches given as functions, keys without an effect, and what Optuna's dashboard is shown."""

import optuna
import pytest

import analysis
import cbmcore
from cbmcore import UserError
from cbmcore.training.config import RunConfig
from cbmcore.training.inert_keys import inert_keys
from sweeps import Arm, Choice, LogUniform, Study, Uniform

from support import Interrupted, interrupt_after, sweep_here

BASE = {"data.name": "table", "model.name": "cbm", "train.epochs": 3, "eval.policies": ""}


def by_optimiser(trial):
    optimiser = trial.suggest_categorical("optimiser", ["sgd", "adamw"])
    if optimiser == "sgd":
        return {"train.optimizer": "sgd", "train.lr": trial.suggest_float("sgd rate", 0.1, 0.5), "train.clip_norm": 5}
    return {"train.optimizer": "adamw", "train.lr": trial.suggest_float("adam rate", 1e-3, 1e-2, log=True)}


def study(*arms, samples=8, **keys):
    return Study("?", list(arms), BASE | keys, 1, samples)


def trials(out):
    return analysis.load(out).runs.query("role == 'search'").sort_values("trial")


def test_each_branch_has_its_own_range_and_the_search_resumes(table, tmp_path):
    searched = study(Arm("a", search=by_optimiser))
    with pytest.raises(Interrupted):
        sweep_here(searched, tmp_path / "resumed", data=table, before_each=interrupt_after(5))
    assert len(sweep_here(searched, tmp_path / "resumed", data=table).trained) == 3 + 1
    sweep_here(searched, tmp_path / "whole", data=table)
    runs = trials(tmp_path / "whole")
    assert trials(tmp_path / "resumed").run_id.tolist() == runs.run_id.tolist()
    assert set(runs["train.optimizer"]) == {"sgd", "adamw"}
    assert ((runs["train.lr"] >= 0.1) == (runs["train.optimizer"] == "sgd")).all()
    assert "test/search_importance" in analysis.tables(analysis.load(tmp_path / "whole"))


def test_a_search_function_starts_anew_only_if_its_ranges_change(table, tmp_path):
    def rate(name, high):
        return study(Arm("a", search=lambda trial: {"train.lr": trial.suggest_float(name, 0.01, high)}), samples=2)

    assert [len(sweep_here(rate("lr", high), tmp_path, data=table).trained) for high in (0.1, 0.1, 0.2)] == [3, 0, 3]


def test_a_pinned_choice_takes_its_own_branch(table, tmp_path):
    sweep_here(study(Arm("a", search=by_optimiser), samples=6), tmp_path, data=table, pinned={"train.optimizer": "sgd"})
    assert trials(tmp_path)["train.lr"].min() >= 0.1


def raising(trial):
    return {"train.lr": 0.1 / trial.suggest_int("count", 0, 9)}


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (raising, "search function raising raised ZeroDivisionError.* at line"),
        (lambda trial: {"train.lrr": 0.1}, "search function <lambda> returns a wrong key.*Did you mean 'train.lr'"),
        (lambda trial: trial.suggest_float("lr", 0, 1), "must return a dict"),
        (lambda trial: {"data.split_seed": trial.suggest_int("seed", 0, 9)}, "can't be searched"),
        (lambda trial: {"model.dropout": trial.suggest_float("dropout", 0, 1.2)}, "model.dropout=1"),
    ],
)
def test_a_bad_search_function_is_named_in_the_dry_run(function, words, table, tmp_path):
    with pytest.raises(UserError, match=words):
        study(Arm("a", search=function)).run(data=table, out=str(tmp_path), dry_run=True, address="local")


def test_momentum_is_searched_and_named_only_under_sgd(table, tmp_path):
    ranges = {"train.optimizer": Choice("sgd", "adamw"), "train.momentum": Uniform(0, 0.8)}
    sweep_here(study(Arm("a", search=ranges), **{"train.lr": 0.02}), tmp_path, data=table)
    runs = trials(tmp_path)
    assert runs.query("`train.optimizer` == 'adamw'")["train.momentum"].tolist() == [0.9]
    tables = analysis.tables(analysis.load(tmp_path))
    assert tables["test/best"]["Searched keys"].tolist() == ["optimizer=adamw"]
    panel = analysis.figures(analysis.load(tmp_path))["test/search_effects"].axes[1]
    assert sum(len(line.get_xdata()) for line in panel.lines) == len(runs) - 1


def test_a_search_of_keys_without_effect_is_no_search(table, tmp_path):
    ranges = {"train.lr": LogUniform(1e-4, 1), "train.augment": Choice("none", "crop")}
    schedule = sweep_here(
        study(Arm("a", {"model.name": "pcbm", "train.head_lr": 0.01}, search=ranges)), tmp_path, data=table
    )
    assert len(schedule.trained) == 1
    assert "doesn't search train.lr, which has no effect" in " ".join(schedule.plan.notes)


def test_a_grid_is_refused_if_it_has_no_effect_anywhere_and_shrinks_where_it_has_none(table, tmp_path):
    momenta = {"train.momentum": [0.5, 0.8]}
    with pytest.raises(UserError, match=r"grid over train\.momentum, which has no effect: adamw has none"):
        sweep_here(study(Arm("a", grid=momenta)), tmp_path, data=table)
    sweep_here(study(Arm("a", grid=momenta | {"train.optimizer": ["sgd", "adamw"]})), tmp_path, data=table)
    assert sorted(analysis.load(tmp_path).table().to_frame().Model) == [
        "a (momentum=0.5, optimizer=sgd)",
        "a (momentum=0.8, optimizer=sgd)",
        "a (optimizer=adamw)",
    ]


OTHER_VALUES = {
    "train.momentum": 0.1,
    "train.step_epochs": 1,
    "train.step_factor": 0.7,
    "train.head_epochs": 9,
    "train.balance_scope": "both",
    "train.augment": "crop",
    "train.backbone_lr": 0.5,
    "train.lr": 0.2,
    "train.head_lr": 0.2,
    "model.extra_loss_weight": 3,
}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"train.optimizer": "sgd", "train.schedule": "step", "train.step_epochs": 2, "train.balance_concepts": True},
        {"train.mode": "sequential"},
        {"model.name": "pcbm"},
        {"model.name": "probe"},
    ],
)
def test_a_key_is_called_inert_exactly_if_it_changes_no_weight(keys, table):
    def weights(config):
        return [tensor.tolist() for tensor in cbmcore.train(config, table).model.parameters()]

    config = {"data.name": "table", "model.name": "cbm", "train.epochs": 3, "train.head_lr": 0.01} | keys
    dataset = cbmcore.load("table", table)
    inert = inert_keys(RunConfig.parse(config).resolve(dataset), dataset, OTHER_VALUES)
    unchanged = weights(config)
    assert {key for key, value in OTHER_VALUES.items() if weights(config | {key: value}) == unchanged} == set(inert)


def test_optunas_dashboard_has_each_trials_run_id_and_values_by_epoch(table, tmp_path):
    searched = study(Arm("a", search=by_optimiser), **{"train.epochs": 12, "eval.every": 1})
    for _ in ("while it runs", "once it is resumed"):
        storage = optuna.storages.InMemoryStorage()
        sweep_here(searched, tmp_path, data=table, storage=storage)
        shown = optuna.load_study(study_name=None, storage=storage).trials
        assert [trial.user_attrs["run_id"] for trial in shown] == trials(tmp_path).run_id.tolist()
        assert {trial.state.name for trial in shown} == {"COMPLETE", "PRUNED"}
        history = analysis.load(tmp_path).history.query("split == 'val' and metric == 'score'")
        for trial in shown:
            stored = history[history.run_id == trial.user_attrs["run_id"]]
            assert trial.intermediate_values == dict(zip(stored.epoch, stored.value, strict=True)) != {}
