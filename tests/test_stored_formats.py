"""What format version 1 stored must open for good. The files in samples/v1 are never regenerated."""

import json
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import analysis
from analysis.render.formats import to_csv
from analysis.store.schema import VERSION_KEY
from cbmcore import Predictor
from cbmcore.base.registry import is_builtin
from cbmcore.training.config import all_section_types
from sweeps import Arm, LogUniform, Study
from sweeps.engine.commands.stored_runs import export_run

from support import SAMPLES, sweep_here

V1 = SAMPLES / "v1"
STUDY = Study(
    "The stored sample.",
    [
        Arm("matryoshka", {"model.name": "matryoshka"}),
        Arm("minimal", {"model.name": "minimal"}, search={"model.ib_weight": LogUniform(0.1, 1)}),
    ],
    {
        "data.name": "toy_birds",
        "data.samples": 960,
        "data.max_classes": 8,
        "backbone.image_size": 8,
        "train.epochs": 12,
        "train.batch_size": 16,
        "train.optimizer": "sgd",
        "train.lr": 0.01,
        "eval.metrics": "stopping_rule,cka,urr,ordering,latent_density",
        "eval.every": 6,
    },
    seeds=2,
    samples=2,
)


def defaults():
    return {
        f"{section.__name__}.{name}": info.default
        for section in all_section_types()
        if is_builtin(section)
        for name, info in section.model_fields.items()
    }


def test_the_stored_sweep_gives_the_stored_tables():
    tables = analysis.tables(analysis.load(V1 / "results"))
    for file in (files := list(V1.glob("tables/*.csv"))):
        assert to_csv(tables[f"test/{file.stem}"]) == file.read_text(), file.name
    assert len(files) > 10


def test_run_ids_and_defaults_have_not_changed(tmp_path):
    """A run id leaves default values out, so a changed default would quietly reuse results of the old one."""
    assert json.loads((V1 / "defaults.json").read_text()).items() <= defaults().items()
    assert sweep_here(STUDY, shutil.copytree(V1 / "results", tmp_path / "results")).trained == []


def test_the_stored_checkpoint_resumes_and_training_still_gives_the_stored_losses(tmp_path):
    shutil.copytree(V1 / "checkpoints", tmp_path / "checkpoints")
    sweep_here(STUDY, tmp_path, arms=("matryoshka",))
    sweep_here(STUDY, tmp_path, arms=("minimal",))
    old, new = (pd.read_parquet(folder / "history").query("metric == 'loss'") for folder in (V1 / "results", tmp_path))
    both = old.merge(new, on=["run_id", "epoch"])
    assert len(both) >= 3 * 12
    assert both.value_y.tolist() == pytest.approx(both.value_x.tolist(), rel=5e-3)
    assert not list(tmp_path.glob("checkpoints/*"))


def test_the_stored_weights_and_export(tmp_path):
    export_run(str(V1 / "results"), None, 8, 0.9, tmp_path)
    torch.testing.assert_close(
        *(safetensors.torch.load_file(folder / "model.safetensors") for folder in (tmp_path, V1 / "export"))
    )
    prediction, expected = Predictor(V1 / "export").predict(V1 / "bird.png"), json.loads((V1 / "bird.json").read_text())
    assert (prediction.label, prediction.probability) == (
        expected["label"],
        pytest.approx(expected["probability"], abs=1e-4),
    )


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    file = next(shutil.copytree(V1 / "results", tmp_path / "results").glob("runs/*"))
    pq.write_table(pq.read_table(file).replace_schema_metadata({VERSION_KEY: "99"}), file)
    assert "Upgrade cbmsweep" in analysis.load(tmp_path).problems[0]
    with pytest.raises(analysis.ResultsError, match="Upgrade cbmsweep"):
        sweep_here(STUDY, tmp_path / "results")
