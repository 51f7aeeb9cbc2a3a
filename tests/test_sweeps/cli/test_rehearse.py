import pytest
import torch

import cbmcore
from cbmcore.exporting.predictor import Predictor
from cbmcore.models.cbm import Cbm
from cbmcore.training.loop import Trainer
from sweeps import Arm, Choice, LogUniform, Study

SEARCH = {"model.nesting": Choice("2-8", "4-8"), "train.lr": LogUniform(1e-3, 1e-2)}
ARMS = [
    Arm("cbm", {"model.name": "cbm"}, grid={"train.mode": ["joint", "sequential"], "model.dropout": [0.1, 0.2]}),
    Arm("nested", {"model.name": "matryoshka"}, search=SEARCH),
    Arm("vanilla", {"model.name": "vanilla"}),
]


def rehearse(arms, table, folder, capsys):
    study = Study("?", arms, {"data.name": "table", "train.epochs": 10_000}, name="test")
    assert study.run(data=table, out=folder / "results", rehearse=True).runs.empty
    assert not list(folder.iterdir())
    return capsys.readouterr().out


def test_each_shape_is_rehearsed_once_and_nothing_is_stored(table, tmp_path, capsys):
    output = rehearse(ARMS, table, tmp_path, capsys)
    assert output.count(": passed") == 5
    assert "nested (model.nesting=4-8): passed" in output
    assert "The rehearsal passed" in output


def test_each_backbone_is_rehearsed_once_and_not_with_every_model(table, tmp_path, capsys):
    backbones = {"backbone.name": Choice("identity", "mlp")}
    output = rehearse(
        [Arm(name, {"model.name": name}, search=backbones) for name in ("cbm", "cem", "minimal")],
        table,
        tmp_path,
        capsys,
    )
    assert output.count(": passed") == 3
    assert "backbone.name=mlp" in output
    assert "backbone.name=identity" in output


def fail(*arguments, **keywords):
    raise RuntimeError("planted")


@pytest.mark.parametrize(
    ("owner", "method", "step"),
    [
        (Cbm, "loss_terms", "the first steps"),
        (Trainer, "restore", "the resume"),
        (Cbm, "head_weights", "evaluation"),
        (Predictor, "predict", "the export"),
    ],
)
def test_a_failure_names_the_config_and_the_step(owner, method, step, table, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(owner, method, fail)
    output = rehearse([Arm("cbm", {"model.name": "cbm"}, grid={"model.top_k": [4]})], table, tmp_path, capsys)
    assert f"The rehearsal failed.\ncbm (model.top_k=4): failed at {step}" in output
    assert "planted" in output


def test_a_failed_report_and_a_diverged_run_fail_it_too(table, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("analysis.report.page.write_report", fail)
    cbmcore.register_loss("nan")(lambda model, state, batch: state.sum() * torch.nan)
    arms = [Arm("fine", {"model.name": "cbm"}), Arm("nan", {"model.name": "cbm", "model.extra_loss": "nan"})]
    output = rehearse(arms, table, tmp_path, capsys)
    assert "failed at the report" in output
    assert "nan: failed at the first steps" in output
