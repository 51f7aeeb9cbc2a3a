"""The training loop under real DDP. tests/engine/test_ray_train.py does the same through Ray."""

import os
import sys

import torch
import torch.distributed as dist

import cbmcore
from cbmcore.base.registry import is_builtin
from cbmcore.built_in import MODELS
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import fit
from cbmcore.training.parallel import DataParallel
from cbmcore.training.run import Run

from support import model_config

DETERMINISTIC = {"vanilla", "cbm", "matryoshka", "arcbm", "label_free"}


def states(configs, table, parallel):
    found = []
    for config in configs:
        fit(run := Run(RunConfig.parse(config), cbmcore.load("table", table), 0, parallel))
        found.append(
            (torch.cat([p.detach().flatten() for p in run.network.parameters()]), run.observe("test", 149).state)
        )
    return found


def worker(rank, configs, table, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    torch.save(states(configs, table, DataParallel()), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_every_model_trains_on_two_workers_as_on_one(table, tmp_path):
    uneven = {"train.epochs": 2, "train.batch_size": 51, "train.optimizer": "sgd", "train.lr": 0.01}
    configs = [model_config(name, table) | uneven for name, model in MODELS.entries.items() if is_builtin(model)]
    nested = model_config("matryoshka", table) | uneven
    configs += [
        nested | extra
        for extra in (
            {"model.level_sampling": "random"},
            {"train.mode": "sequential"},
            {"train.accumulation": 2, "train.balance_classes": True},
            {"train.batch_size": 1, "train.epochs": 1},
        )
    ]
    torch.multiprocessing.spawn(worker, (configs, table, tmp_path), 2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for config, *results in zip(configs, first, second, states(configs, table, None), strict=True):
        torch.testing.assert_close(results[0], results[1], atol=0, rtol=0)
        assert len(results[0][1]) == 149
        if config["model.name"] in DETERMINISTIC:
            torch.testing.assert_close(results[0], results[2], atol=1e-4, rtol=1e-4)
