"""Every model on a GPU: a real one under `make test-gpu`, and otherwise a pretend one.

These tests need only torch, timm, pydantic and pytest, except for the one that evaluates. So they import the modules
that they use, and not `cbmcore`'s public names or the other tests' helpers.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.overrides import TorchFunctionMode

from cbmcore.built_in import MODELS
from cbmcore.config.registry import is_builtin
from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.inputs import Vectors
from cbmcore.exporting.exporter import cut_to_budget
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.weights import Weights
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.runtime.device import fine_tuning_precision, unusable_gpu
from cbmcore.training import run as run_module
from cbmcore.training.config import RunConfig
from cbmcore.training.features import network_inputs
from cbmcore.training.loop import Trainer, fit
from cbmcore.training.packs.pack import packs_of
from cbmcore.training.run import Run
from cbmcore.training.tensor_file import read_tensor_file, tensor_file_bytes

from pretend_gpu import CPU, best_device, pretend_gpu, real_gpu

IS_REAL = bool(os.environ.get("CBMSWEEP_REAL_GPU"))
gpu = real_gpu if IS_REAL else pretend_gpu
SMALL = {"samples": 4, "energy_width": 8, "concept_hidden": 4, "embedding_size": 2, "inference_steps": 3}
CASES = {name: {"model.name": name} for name, model in MODELS.entries.items() if is_builtin(model)} | {
    "sequential": {"model.name": "cbm", "train.mode": "sequential", "train.balance_concepts": True},
    "random level": {"model.name": "matryoshka", "model.level_sampling": "random", "train.optimizer": "sgd"},
}
each_model = pytest.mark.parametrize("case", CASES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert not IS_REAL or unusable_gpu() is None, unusable_gpu()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CBMSWEEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield tmp_path_factory.mktemp("data")


def dataset_of(inputs, bits):
    concepts = tuple(Variable(f"c{j}") for j in range(bits.shape[1]))
    labels, split = bits[:, 0] + 2 * bits[:, 1], np.arange(len(bits)) % 4 - 1
    nuisances = (Variable("n"),), bits[:, 2:3] ^ bits[:, 3:4]
    return Dataset(inputs, concepts, bits, Variable.numbered("y", 4), labels, split.clip(min=0), *nuisances)


@pytest.fixture(scope="module")
def vectors(folder):
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=(256, 6))
    features = bits @ rng.normal(size=(6, 8)) + rng.normal(0, 0.3, (256, 8))
    np.save(folder / "similarities.npy", 0.3 + 0.01 * (features - features.mean(0)))
    return dataset_of(Vectors(features), bits)


@pytest.fixture(scope="module")
def photos(folder):
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=(64, 4))
    for i, row in enumerate(bits):
        pixels = 40 + 150 * row[:3] + rng.integers(50, size=(40, 48, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{i}.png")
    return dataset_of(ImageFiles(folder, np.array([f"{i}.png" for i in range(64)])), bits)


def vector_run(case, vectors, folder, **changes):
    config = {"data.name": "table", "train.epochs": 3, "train.batch_size": 32, "train.lr": 0.02} | CASES[case]
    own = SMALL | {"similarities": str(folder / "similarities.npy"), "dropout": 0.2}
    keys = MODELS[config["model.name"]].Config.model_fields
    return Run(RunConfig.parse(config | {f"model.{k}": v for k, v in own.items() if k in keys} | changes), vectors)


def photo_config(**changes):
    backbone = {"backbone.name": "resnet10t", "backbone.pretrained": False, "backbone.image_size": 32}
    train = {"train.epochs": 3, "train.batch_size": 16, "train.lr": 1e-3, "train.augment": "crop"}
    return RunConfig.parse(
        {"data.name": "table", "model.name": "cbm", "backbone.frozen": False} | backbone | train | changes
    )


class NoiseFromTheCpu(TorchFunctionMode):
    """A GPU has another random generator. Here both devices get the CPU's draws."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is F.dropout:
            return arguments[0]
        result = function(*arguments, **keywords or {})
        if function in (torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.Tensor.exponential_):
            draw = torch.rand(result.shape, generator=torch.Generator().manual_seed(result.numel())).clamp(min=1e-6)
            result.copy_(torch.special.ndtri(draw) if function in (torch.randn, torch.randn_like) else draw)
        return result


def losses(run):
    return [epoch.losses["loss"] for epoch in fit(run)]


def resumed(new_run):
    """The last loss of an undisturbed run, and of one that is restored from a file before its last epoch."""
    trainer = Trainer(new_run())
    for epoch in trainer.epochs():
        if epoch.number == trainer.total - 1:
            checkpoint = tensor_file_bytes(trainer.state(), {})
    second = Trainer(new_run())
    second.restore(read_tensor_file(checkpoint, "checkpoint")[0])
    (again,) = second.epochs()
    return epoch.losses["loss"], again.losses["loss"]


def syncs_per_epoch(run, syncs):
    counts = []
    for _ in Trainer(run).epochs():
        counts.append(dict(syncs))
        syncs.clear()
    return counts


@each_model
def test_losses_equal_the_cpus(case, vectors, folder):
    with best_device(CPU), NoiseFromTheCpu():
        expected = losses(vector_run(case, vectors, folder))
    with gpu(), NoiseFromTheCpu():
        run = vector_run(case, vectors, folder)
        assert next(run.network.parameters()).is_cuda
        assert losses(run) == pytest.approx(expected, rel=5e-3, abs=1e-3)


@each_model
def test_it_resumes_and_exports(case, vectors, folder, tmp_path):
    with gpu():
        first, second = resumed(lambda: vector_run(case, vectors, folder))
        assert first == pytest.approx(second, rel=1e-4)
        run = vector_run(case, vectors, folder)
        fit(run)
        if run.model.no_concepts:  # Its export, if any, needs images.
            return
        seen = run.observe("val")
        expected = seen.output().argmax(1).tolist()
        provenance = {"config": run.config.dotted(), "data_fingerprint": "", "data_notes": ()}
        cut_to_budget(Weights.of(run), None, 0.9, provenance).write(tmp_path)
    for device in (gpu(), best_device(CPU)):
        with device:
            predictor = Predictor(tmp_path)
            found = [int(predictor.predict(row).label) for row in vectors.inputs.values[seen.rows[:12]]]
        assert np.mean(np.equal(found, expected[:12])) > 0.9


@each_model
def test_a_training_step_never_waits_for_the_gpu(case, vectors, folder):
    """An epoch ends with a wait for its loss. So four times the steps must give no further one."""
    with gpu() as syncs:
        few, many = (
            syncs_per_epoch(vector_run(case, vectors, folder, **{"train.batch_size": size}), syncs) for size in (64, 16)
        )
    assert few[-1]
    assert (few[1], few[-1]) == (many[1], many[-1])


@pytest.mark.parametrize("case", ["cbm", "minimal_matryoshka", "evidence"])
def test_a_packed_sweep_ends_as_its_runs_do_alone_and_waits_no_more_for_being_larger(case, vectors, folder):
    def grid(size):
        changes = [{"model.concept_weight": 0.1 * (1 + i), "train.lr": 0.02 / (1 + i)} for i in range(size)]
        configs = [vector_run(case, vectors, folder, **keys).config for keys in changes]
        return [Run(config, vectors, seed) for seed, config in enumerate(configs)]

    waits = []
    with gpu() as syncs:
        for size in (2, 6):
            (together,) = packs_of([Trainer(run) for run in grid(size)])
            epochs = [trainer.epochs() for trainer in together.trainers]
            for _ in range(3):
                syncs.clear()
                together.train_epoch()
                last = [next(of_run).losses["loss"] for of_run in epochs]
            waits.append(dict(syncs))
            assert last == pytest.approx([losses(run)[-1] for run in grid(size)], rel=5e-3)
    assert waits[0] == waits[1] != {}


@each_model
def test_it_evaluates(case, vectors, folder):
    for package in ("pyarrow", "scipy", "sklearn"):
        pytest.importorskip(package)
    from cbmcore.evaluation.evaluator import EvalConfig, Evaluation

    probes = ["leakage", "ordering", "latent_density"] if case in ("minimal_matryoshka", "cem") else []
    policies = ["prefix", "random:error=0.1", "confidence:group", "oracle"]
    if case == "cbm":
        probes += ["bypass", "nis", "ctl", "icl", "anec"]
        policies += ["coop", "ectp", "eudtp", "cctp", "validation", "confidence:realign"]
    policies += ["learned:group"] if case == "intcem" else []
    parts = EvalConfig(metrics=("calibration", "stopping_rule", *probes), policies=tuple(policies)).parts()
    with gpu():
        run = vector_run(case, vectors, folder)
        fit(run)
        evaluation = Evaluation(run)
        results = [evaluation.measure(part, "test", repeats=1) for part in parts]
        assert all(result.rows(with_scores=True) for result in results if result.measurements)
        seen = evaluation.observed["test"]
        accuracy = np.mean(seen.output().argmax(1).cpu().numpy() == vectors.labels[seen.rows])
    found = {(m.metric, m.level): m.value for result in results for m in result.measurements}
    assert found["accuracy", run.model.levels[-1]] == pytest.approx(accuracy)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_fine_tuning_follows_the_cpu_resumes_and_never_waits(precision, photos, monkeypatch):
    monkeypatch.setattr(run_module, "RESIDENT_BYTES", 0)  # As for a large dataset.
    with best_device(CPU):
        expected = losses(Run(photo_config(**{"train.precision": "fp32"}), photos))
    # The pretend GPU can't scale a loss, so there the CPU plays fp16.
    with best_device(CPU) if precision == "fp16" and not IS_REAL else gpu() as syncs:
        config = photo_config(**{"train.precision": precision})
        first, second = resumed(lambda: Run(config, photos))
        assert first == pytest.approx(second, rel=0.02 if IS_REAL else 1e-6)
        assert first == pytest.approx(expected[-1], rel=0.02 if precision == "fp32" else 0.25)
        if syncs is not None:
            few, many = (
                syncs_per_epoch(
                    Run(photo_config(**{"train.precision": precision, "train.batch_size": n}), photos), syncs
                )
                for n in (16, 8)
            )
            assert few[-1] == many[-1]


def test_loss_scaling_keeps_gradients_that_fp16_would_lose(photos, monkeypatch):
    def share_moved(**scaler):
        with gpu() if IS_REAL else best_device(CPU), monkeypatch.context() as patch:
            run = Run(photo_config(**{"train.precision": "fp16", "train.weight_decay": 0, "train.epochs": 1}), photos)
            terms = run.model.loss_terms
            patch.setattr(run.model, "loss_terms", lambda *given: {k: 1e-7 * v for k, v in terms(*given).items()})
            trainer = Trainer(run)
            if scaler:
                trainer._scaler = torch.amp.GradScaler(run.device.type, **scaler)
            weight = next(run.network.backbone.parameters())
            before = weight.detach().clone()
            list(trainer.epochs())
            return (weight != before).float().mean().item(), trainer.state()

    (scaled, state), (unscaled, _) = share_moved(), share_moved(enabled=False)
    assert scaled > 0.9
    assert unscaled < 0.1
    assert state["scaler.scale"] > 1


def test_a_card_without_bf16_gets_fp16(monkeypatch):
    for has_bf16, precision in ((True, "bf16"), (False, "fp16")):
        monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda including_emulation, has=has_bf16: has)
        assert fine_tuning_precision(torch.device("cuda")) == precision


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05), ("fp16", 0.01)])
def test_the_feature_cache_holds_the_cpus_features(precision, tolerance, photos, tmp_path, monkeypatch):
    backbone = photo_config(**{"backbone.frozen": True}).resolve(photos).backbone
    monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path / "cpu"))
    with best_device(CPU):
        expected = network_inputs(photos.inputs, Pipeline.of(backbone, photos.inputs))[:]
    monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path / "gpu"))
    with gpu():
        found = network_inputs(photos.inputs, Pipeline.of(backbone, photos.inputs, precision))[:]
    assert list(tmp_path.glob("gpu/features/*/*.npy"))
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


def test_these_tests_need_only_torch_and_timm():
    absent = ["ray", "optuna", "pandas", "pyarrow", "scipy", "sklearn", "h5py", "matplotlib", "rich", "typer"]
    code = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); import benchmarks.fine_tuning; "
        f"sys.exit(pytest.main(['-q', '-o', 'addopts=', '--confcutdir', {str(Path(__file__).parent)!r}, {__file__!r}, "
        "'-k', '(resumes_and_exports and matryoshka) or (feature_cache and fp32)']))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
