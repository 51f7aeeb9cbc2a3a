"""Runs that are trained as one end where they would alone."""

import pytest
import torch

import cbmcore
from cbmcore.built_in import MODELS
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import Trainer
from cbmcore.training.pack import can_be_packed, packs_of
from cbmcore.training.run import Run

from support import model_config

PACKING = {"cbm", "matryoshka", "minimal", "minimal_matryoshka", "vanilla", "hybrid", "evidence", "hard", "cem"}
DIFFERENCES = [
    {"model.concept_weight": 0.3, "model.dropout": 0.2, "train.weight_decay": 0.5},
    {"model.ib_weight": 2.0, "model.prototype_scale": 2.0, "model.level_weights": "power:1", "train.head_lr": 0.05},
    {"train.lr": 0.005, "train.clip_norm": 0.5},
]


def trainers(name, table, seeds, **keys):
    dataset, known = cbmcore.load("table", table), MODELS[name].Config.dotted_keys()
    found = []
    for seed, changes in zip(seeds, DIFFERENCES, strict=True):
        changes = {key: value for key, value in changes.items() if key in known or key.startswith("train.")}
        config = model_config(name, table) | {"train.epochs": 2, "train.optimizer": "sgd"} | changes | keys
        found.append(Trainer(Run(RunConfig.parse(config), dataset, seed)))
    return found


def trained(members, packs):
    epochs, history = [member.epochs() for member in members], []
    while can_be_packed(members[0]):
        for pack in packs:
            pack.train_epoch()
        history += [next(of_member).losses for of_member in epochs]
    history += [epoch.losses for of_member in epochs for epoch in of_member]
    return history, [member.state() for member in members]


@pytest.mark.parametrize(("seeds", "optimizer"), [((0, 1, 2), "sgd"), ((5, 5, 5), "adamw")])
@pytest.mark.parametrize("name", MODELS.entries)
def test_every_model_ends_as_it_does_alone(name, seeds, optimizer, table):
    members, alone = (trainers(name, table, seeds, **{"train.optimizer": optimizer}) for _ in range(2))
    packs = packs_of(members) if can_be_packed(members[0]) else []
    assert [len(pack.trainers) for pack in packs] == [3] or name not in PACKING
    torch.testing.assert_close(
        trained(members, packs), trained(alone, []), atol=2e-3 if optimizer == "adamw" else 1e-4, rtol=1e-3
    )


def branching(model, state):
    return state.square().mean() if state.mean() > 0 else state.abs().mean()


def counting(model, state):
    model.columns.mean += 1e-3
    return state.mean()


def drawing_in_place(model, state):
    return (state * torch.empty(state.shape).normal_()).mean()


@pytest.mark.parametrize("term", [branching, counting, drawing_in_place])
def test_code_that_a_pack_would_change_runs_alone(term, table):
    cbmcore.register_loss("odd")(lambda model, state, batch: term(model, state))
    members, alone = (trainers("cbm", table, (0, 1, 2), **{"model.extra_loss": "odd"}) for _ in range(2))
    assert packs_of(members) == []
    torch.testing.assert_close(trained(members, []), trained(alone, []), atol=0, rtol=0)


def test_many_runs_of_a_seed_are_a_pack_of_their_own_and_share_their_noise(table):
    def twelve():
        wide = {"model.dropout": 0.3, "train.batch_size": 8, "train.epochs": 1}
        return [trainer for seed in (0, 0, 1, 1) for trainer in trainers("minimal", table, [seed] * 3, **wide)]

    packs = packs_of(members := twelve())
    assert [{trainer.run.seed for trainer in pack.trainers} for pack in packs] == [{0}, {1}]
    torch.testing.assert_close(trained(members, packs), trained(twelve(), []), atol=1e-4, rtol=1e-3)


def test_a_layer_that_is_wider_than_its_batch_ends_as_it_does_alone(table):
    members, alone = (trainers("cbm", table, (0, 1, 2), **{"model.encoder_hidden": 100}) for _ in range(2))
    packs = packs_of(members)
    assert len(packs) == 1
    torch.testing.assert_close(trained(members, packs), trained(alone, []), atol=1e-4, rtol=1e-3)
