"""Whatever a run's numbers, names or export depend on is in its id, or is read afresh. Nothing else is."""

import os
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import analysis
import cbmcore
from analysis.report import command as report
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.training import features
from sweeps import Arm, Study

from support import invoke, photo_table, sweep_here


def test_an_export_follows_a_mended_header(project, tmp_path):
    project.edit('"train.epochs": 3', '"train.epochs": 20, "train.batch_size": 16')
    frame = pd.read_csv(project.table)
    swapped = {f"feature:{j}": f"feature:{11 - j}" for j in range(12)}
    frame.rename(columns=swapped).to_csv(project.table, index=False)
    project.run(arms=("a",), seeds=1)
    frame.to_csv(project.table, index=False)
    assert project.run(arms=("a",), seeds=1).trained == []
    invoke("predict", cbmcore.export(project.out, tmp_path / "model"), project.table, "--out", tmp_path / "said.csv")
    assert (pd.read_csv(tmp_path / "said.csv").predicted == frame.label).mean() > 0.8


def test_the_report_follows_renamed_images(project):
    project.edit('"train.epochs": 3', '"train.epochs": 1, "backbone.name": "small_cnn", "backbone.image_size": 8')
    for name in ("before", "after"):
        project.table = photo_table(project.table.parent, name)
        trained = project.run(arms=("a",), seeds=1).trained
    assert trained == []
    assert project.results().predictions.path.str.startswith("images/after").all()
    report.main([str(project.out), "--samples"])
    page = (project.out / "report/index.html").read_text()
    assert "images/after" in page
    assert "images/before" not in page


def features_of(table):
    inputs = cbmcore.load("table", table).inputs
    backbone = BackboneConfig(name="resnet10t", pretrained=False, image_size=32).resolve(inputs)
    return features.Extraction(inputs, Pipeline.of(backbone, inputs))


def test_a_feature_is_stored_under_the_bytes_that_it_came_from(tmp_path, monkeypatch):
    table = photo_table(tmp_path)
    monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path / "clean"))
    expected = features_of(table).features()[:]

    monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path / "disturbed"))
    extraction, file = features_of(table), tmp_path / "images/photo 90.jpg"
    extraction.shard(0)
    original, times = file.read_bytes(), (file.stat().st_atime_ns, file.stat().st_mtime_ns)
    Image.new("RGB", (12, 12)).save(file)
    with pytest.raises(cbmcore.UserError, match=r"photo 90\.jpg has changed"):
        extraction.features()
    file.write_bytes(original)
    os.utime(file, ns=times)
    np.testing.assert_allclose(features_of(table).features()[:], expected, atol=1e-5)


def test_only_a_new_image_is_encoded(tmp_path, monkeypatch):
    first = features_of(photo_table(tmp_path / "a")).features()[:]
    table = photo_table(tmp_path / "b", "renamed")
    Image.new("RGB", (12, 12), "teal").save(tmp_path / "b/images/renamed 7.jpg")
    encoded, compute = [], features.Extraction._computed
    monkeypatch.setattr(
        features.Extraction, "_computed", lambda self, rows: encoded.extend(rows) or compute(self, rows)
    )
    second = features_of(table).features()[:]
    assert encoded == [7]
    assert np.flatnonzero((first != second).any(1)).tolist() == [7]


@pytest.fixture
def with_helper(project, monkeypatch):
    project.edit('"train.epochs": 3', '"train.epochs": 1, "model.extra_loss": "penalty"')
    project.edit("    return 0.0 * state", "    import late_helper\n\n    return late_helper.scale() * state")
    project.file.with_name("late_helper.py").write_text("def scale():\n    from deeper import X\n    return X\n")
    project.file.with_name("deeper.py").write_text("X = 0.1\n")
    yield project
    for name in ("late_helper", "deeper", "plots"):
        sys.modules.pop(name, None)


def test_a_module_that_is_imported_late_counts(with_helper):
    assert len(with_helper.run(seeds=1).trained) == 2
    assert with_helper.run(seeds=1).trained == []
    with_helper.file.with_name("deeper.py").write_text("X = 0.2\n")
    assert len(with_helper.run(seeds=1).trained) == 2


@pytest.mark.parametrize(
    ("plots", "retrained"),
    [("import matplotlib\nmatplotlib.use('Agg')\n", 0), ("import deeper\ndeeper.X = 3\n", 2)],
)
def test_another_module_counts_only_if_it_changes_what_the_model_uses(plots, retrained, with_helper):
    with_helper.run(seeds=1)
    with_helper.file.with_name("plots.py").write_text(plots)
    with_helper.edit("from cbmcore import", "import plots\nfrom cbmcore import")
    assert len(with_helper.run(seeds=1).trained) == retrained


def test_studies_whose_names_differ_in_punctuation_both_show(table, tmp_path):
    for name, dropout in (("a b", 0.1), ("a_b", 0.2)):
        base = {"data.name": "table", "model.name": "cbm", "train.epochs": 1, "model.dropout": dropout}
        sweep_here(Study("?", [Arm("cbm")], base, seeds=1, name=name), tmp_path, data=table)
    assert {"a_b/best", "a_b-2/best"} <= analysis.tables(analysis.load(tmp_path)).keys()
