"""The training loop under real DDP. test_ray_train.py does the same through Ray."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import cbmcore
from cbmcore.built_in import MODELS
from cbmcore.config.registry import is_builtin
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import fit
from cbmcore.training.parallel import DataParallel
from cbmcore.training.run import Run

from support import model_config


class NoiseBySample(TorchFunctionMode):
    """Workers draw their own noise, so no noisy model could match one process. Here every sample of a batch gets the
    same draw, which depends on nothing but the shape of one sample's noise."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function is F.dropout:
            return arguments[0]
        if function in (torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.Tensor.exponential_):
            one = result[0] if result.ndim > 1 else result
            draw = torch.rand(one.shape, generator=torch.Generator().manual_seed(one.numel()))
            result.copy_(torch.special.ndtri(draw) if function in (torch.randn, torch.randn_like) else draw)
        return result


def states(configs, table, parallel):
    found = []
    for config in configs:
        run = Run(RunConfig.parse(config), cbmcore.load("table", table), 0, parallel)
        with NoiseBySample():
            fit(run)
        weights = torch.cat([parameter.detach().flatten() for parameter in run.network.parameters()])
        found.append((weights, run.observe("test", 149).state))
    return found


def worker(rank, configs, table, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    torch.save(states(configs, table, DataParallel()), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_every_model_trains_on_two_workers_as_on_one(table, tmp_path):
    uneven = {"train.epochs": 2, "train.batch_size": 51, "train.optimizer": "sgd", "train.lr": 0.01}
    configs = [model_config(name, table) | uneven for name, model in MODELS.entries.items() if is_builtin(model)]
    configs.append(model_config("sparse", table) | uneven | {"model.variant": "l1"})
    nested = model_config("matryoshka", table) | uneven
    configs += [
        nested | extra
        for extra in (
            {"model.level_sampling": "random"},
            {"train.mode": "sequential"},
            {"train.accumulation": 2, "train.balance_classes": True},
            {"train.batch_size": 1, "train.epochs": 1},
            {"train.clip_norm": 0.5, "train.schedule": "plateau", "train.plateau_epochs": 1, "train.epochs": 8},
            {"train.keep": "best", "train.patience": 2, "train.epochs": 30, "train.lr": 0.1},
        )
    ]
    torch.multiprocessing.spawn(worker, (configs, table, tmp_path), 2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for config, *results in zip(configs, first, second, states(configs, table, None), strict=True):
        torch.testing.assert_close(results[0], results[1], atol=0, rtol=0)
        assert len(results[0][1]) == 149
        if (config["model.name"], config.get("model.variant")) == ("sparse", None):
            # Its Gumbel loss takes a softmax over the samples that a worker holds, so it can only come close.
            assert F.cosine_similarity(results[0][0], results[2][0], 0) > 0.99
        else:
            torch.testing.assert_close(results[0], results[2], atol=1e-4, rtol=1e-4, msg=str(config))
