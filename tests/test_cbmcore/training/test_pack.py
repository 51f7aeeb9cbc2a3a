"""Runs that are trained as one end where they would alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import cbmcore
from cbmcore.built_in import MODELS
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import Trainer
from cbmcore.training.packs.pack import can_be_packed, packs_of
from cbmcore.training.packs.packable import PACKING_MODELS
from cbmcore.training.packs.randomness import PerRunRandomness
from cbmcore.training.run import Run

from support import blobs, model_config

PACKING = [name for name, model in MODELS.entries.items() if model in PACKING_MODELS]
DIFFERENCES = [
    {"model.concept_weight": 0.3, "model.dropout": 0.2, "train.weight_decay": 0.5, "model.correction_weight": 0.0},
    {"model.ib_weight": 2.0, "model.prototype_scale": 2.0, "model.level_weights": "power:1", "train.head_lr": 0.05},
    {"train.lr": 0.005, "train.clip_norm": 0.5, "model.hidden_dropout": 0.1, "model.random_interventions": 0.6}
    | {"train.momentum": 0.5, "train.step_factor": 0.5, "model.concept_weight": 0.0},
]


def trainers(name, table, seeds, **keys):
    dataset, known = cbmcore.load("table", table), MODELS[name].Config.dotted_keys()
    found = []
    for seed, changes in zip(seeds, DIFFERENCES, strict=True):
        changes = {key: value for key, value in (changes | keys).items() if key in known or key.startswith("train.")}
        config = model_config(name, table) | {"train.epochs": 2, "train.optimizer": "sgd"} | changes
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


def assert_one_pack_ends_as_alone(name, table, seeds, atol=1e-4, **keys):
    members, alone = (trainers(name, table, seeds, **keys) for _ in range(2))
    packs = packs_of(members)
    assert [len(pack.trainers) for pack in packs] == [3]
    torch.testing.assert_close(trained(members, packs), trained(alone, []), atol=atol, rtol=1e-3)


def test_the_runs_of_these_tests_differ_in_every_key_that_may_differ():
    declared = {f"model.{key}" for keys in PACKING_MODELS.values() for key in keys}
    assert declared <= {key for changes in DIFFERENCES for key in changes}
    assert len(PACKING) == len(PACKING_MODELS)


@pytest.mark.parametrize(("seeds", "optimizer"), [((0, 1, 2), "sgd"), ((5, 5, 5), "adamw")])
@pytest.mark.parametrize("name", PACKING)
def test_every_model_that_packs_ends_as_it_does_alone(name, seeds, optimizer, table):
    atol = 2e-3 if optimizer == "adamw" else 1e-4
    assert_one_pack_ends_as_alone(name, table, seeds, atol, **{"train.optimizer": optimizer})


@pytest.mark.parametrize("name", PACKING)
def test_so_it_does_on_two_concepts_with_gaps_and_with_its_other_settings(name, tmp_path):
    frame = blobs(200).drop(columns=[f"{'ab'[j // 4]}::c{j}" for j in range(2, 8)])
    frame["a::c0"] = frame["a::c0"].where(frame.index % 3 > 0)
    frame["a::c1"] = np.array(["red", "green", "blue"])[frame.index % 8 % 3]
    table = tmp_path / "table.csv"
    frame.to_csv(table, index=False)
    keys = {"train.balance_concepts": True, "train.balance_classes": True, "train.batch_size": 48}
    keys |= {"model.shared_head": True, "model.head_hidden": 5, "model.encoder_hidden": 100, "model.side_probe": False}
    keys |= {"model.head_input": "probabilities", "model.categorical": "softmax", "model.nesting": "1-2"}
    assert_one_pack_ends_as_alone(name, table, (0, 1, 2), **keys)


@pytest.mark.parametrize("mode", ["sequential", "independent"])
def test_so_it_does_in_two_phases(mode, table):
    assert_one_pack_ends_as_alone("minimal_matryoshka", table, (0, 1, 2), **{"train.mode": mode})


def test_what_is_not_proven_to_pack_trains_alone(table):
    @cbmcore.register_model("cooling")
    class Cooling(MODELS["cbm"]):
        temperature = 5.0

        def after_step(self, head_lr):
            self.temperature *= 0.9

    cbmcore.register_loss("small")(lambda model, state, batch: state.square().mean())
    assert packs_of(trainers("cooling", table, (0, 1, 2))) == []
    assert packs_of(trainers("intcem", table, (0, 1, 2))) == []
    assert packs_of(trainers("cbm", table, (0, 1, 2), **{"model.extra_loss": "small"})) == []
    assert packs_of(trainers("matryoshka", table, (0, 1, 2), **{"model.level_sampling": "random"})) == []


def test_runs_that_differ_in_a_key_that_the_code_branches_on_share_no_pack(table):
    members = [
        trainer
        for rate in (0.0, 0.5)
        for trainer in trainers("cbm", table, (0, 1, 2), **{"model.training_corrections": rate})
    ]
    rates = [{trainer.run.config.model.training_corrections for trainer in pack.trainers} for pack in packs_of(members)]
    assert rates == [{0.0}, {0.5}]


def test_dropout_on_cuda_has_the_kernel_that_it_has_alone(monkeypatch):
    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if torch.Tag.nondeterministic_seeded in function.tags:
                random_kernels.append(function)
            return function(*arguments, **(keywords or {}))

    def in_a_pack(values, member):
        draws.member = member
        with draws:
            return F.dropout(values, 0.5, training=True)

    random_kernels, draws = [], PerRunRandomness(torch.device("cpu"), [0, 0])
    with FakeTensorMode(allow_non_fake_inputs=True), Kernels():
        monkeypatch.setattr(torch, "set_rng_state", lambda state: None)
        monkeypatch.setattr(torch, "get_rng_state", lambda: None)
        F.dropout(torch.ones(4, 3, device="cuda"), 0.5)
        torch.vmap(in_a_pack, randomness="same")(torch.ones(2, 4, 3, device="cuda"), torch.arange(2))
    assert random_kernels == [torch.ops.aten.native_dropout.default] * 2


def test_many_runs_of_a_seed_are_a_pack_of_their_own_and_share_their_noise(table):
    def twelve():
        wide = {"model.dropout": 0.3, "train.batch_size": 8, "train.epochs": 1}
        return [trainer for seed in (0, 0, 1, 1) for trainer in trainers("minimal", table, [seed] * 3, **wide)]

    members = twelve()
    packs = packs_of(members)
    assert [{trainer.run.seed for trainer in pack.trainers} for pack in packs] == [{0}, {1}]
    torch.testing.assert_close(trained(members, packs), trained(twelve(), []), atol=1e-4, rtol=1e-3)
