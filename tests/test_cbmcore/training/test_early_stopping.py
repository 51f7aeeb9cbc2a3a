"""Keeping the best epoch, stopping early, the plateau schedule and clipping."""

import pytest
import torch

import cbmcore
from cbmcore.training import early_stopping
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import Trainer
from cbmcore.training.run import Run
from cbmcore.training.tensor_file import read_tensor_file, tensor_file_bytes

from support import model_config

ALL_AT_ONCE = {"train.keep": "best", "train.patience": 4, "train.schedule": "plateau", "train.plateau_epochs": 2}


def new_trainer(table, **keys):
    config = model_config("matryoshka", table) | {f"train.{key.removeprefix('train.')}": v for key, v in keys.items()}
    return Trainer(Run(RunConfig.parse(config), cbmcore.load("table", table)))


def weights_of(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.run.network.parameters()])


@pytest.mark.parametrize("monitor", ["score", "accuracy"])
def test_the_best_validation_epoch_is_kept_and_patience_ends_the_run(monitor, table):
    keys = {"lr": 0.3, "schedule": "constant", "epochs": 40, "monitor": monitor}
    plain, values, weights = new_trainer(table, **keys), [], []
    for _ in plain.epochs():
        values.append(cbmcore.evaluate(plain.run, "val")[monitor, 8])
        weights.append(weights_of(plain))
    last = next(n for n in range(1, 41) if n - 1 - values.index(max(values[:n])) == 3)
    best = values.index(max(values[:last]))
    assert 0 < best < last - 1 < 39

    for keep, kept in (("best", best), ("last", last - 1)):
        watched = new_trainer(table, **keys, keep=keep, patience=3)
        assert len(list(watched.epochs())) == watched.trained == last
        assert torch.equal(weights_of(watched), weights[kept])
        assert watched.kept_epoch == (best + 1 if keep == "best" else None)


@pytest.mark.parametrize(("min_delta", "drops"), [(0, 4), (0.6, 5)])
def test_the_plateau_schedule_is_torchs(min_delta, drops, table, monkeypatch):
    values = [1, 2, 2, 1, 1, 3, 1, 1, 1, 1, 4, 0, 0]
    monkeypatch.setattr(early_stopping, "monitored", lambda *_, given=iter(values): next(given))  # noqa: B008
    trainer = new_trainer(
        table, schedule="plateau", plateau_epochs=2, step_factor=0.5, epochs=len(values), min_delta=min_delta
    )
    optimiser = torch.optim.SGD([torch.zeros(1)], trainer.config.lr)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, "max", 0.5, patience=1, threshold=min_delta)
    for _, value in zip(trainer.epochs(), values, strict=True):
        assert trainer._optimiser.param_groups[0]["lr"] == pytest.approx(optimiser.param_groups[0]["lr"])
        schedule.step(value)
    assert optimiser.param_groups[0]["lr"] == trainer.config.lr / 2**drops


def test_a_clipped_step_has_that_length(table):
    plain = {"optimizer": "sgd", "momentum": 0, "weight_decay": 0, "schedule": "constant", "lr": 1.0}
    steps = []
    for clip_norm in (None, 0.01, 1e6):
        trainer = new_trainer(table, **plain, epochs=1, batch_size=1000, clip_norm=clip_norm)
        before = weights_of(trainer)
        list(trainer.epochs())
        steps.append(weights_of(trainer) - before)
    torch.testing.assert_close(steps[1], 0.01 * steps[0] / steps[0].norm(), atol=1e-6, rtol=0)
    torch.testing.assert_close(steps[2], steps[0])


@pytest.mark.parametrize("mode", ["joint", "sequential"])
def test_all_of_them_survive_a_resume_after_any_epoch(mode, table):
    keys = ALL_AT_ONCE | {"lr": 0.3, "clip_norm": 2, "mode": mode}
    whole = new_trainer(table, **keys)
    list(whole.epochs())
    assert whole.trained < whole.total
    assert whole._stopping.drops > 0
    resumed = new_trainer(table, **keys)
    while next(resumed.epochs(), None):
        saved, resumed = tensor_file_bytes(resumed.state(), {}), new_trainer(table, **keys)
        resumed.restore(read_tensor_file(saved, "checkpoint")[0])
    assert torch.equal(weights_of(resumed), weights_of(whole))
    assert (resumed.trained, resumed.kept_epoch) == (whole.trained, whole.kept_epoch)
