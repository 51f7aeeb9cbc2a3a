"""`data.test_sets`, and tables across studies."""

import numpy as np
import pandas as pd
import pytest

import analysis
import cbmcore
from analysis.report import command as report
from cbmcore import UserError
from sweeps import Arm, LogUniform, Study
from sweeps.engine.ray.preflight import sharing_caches

from support import blobs, invoke, sweep_here

BASE = {"data.name": "table", "model.name": "cbm", "train.epochs": 12, "train.lr": 0.03, "eval.policies": "random"}
ARMS = [Arm("good"), Arm("poor", {"train.lr": 1e-4})]


@pytest.fixture
def sites(tmp_path):
    """A table, and 300 new rows from a site whose features are noisier, followed by all rows of the first."""
    frame = blobs(900)
    features = frame.filter(like="feature:").columns
    frame.loc[600:, features] += np.random.default_rng(0).normal(0, 1.5, (300, 12)).round(4)
    frame[:600].to_csv(tmp_path / "home.csv", index=False)
    frame[600:].to_csv(tmp_path / "new.csv", index=False)
    pd.concat([frame[600:], frame[:600]]).to_csv(tmp_path / "mixed.csv", index=False)
    return tmp_path


def run(sites, out, arms=ARMS, name="test", **keys):
    return sweep_here(Study("?", arms, BASE | keys, 3, name=name), sites / out, data=sites / "home.csv")


def test_a_further_set_has_the_accuracy_of_the_runs_own_predictions_and_enters_the_paired_tables(sites):
    run(sites, "out", [Arm("a", grid={"train.lr": [1e-4, 0.03]})], **{"data.test_sets": f"site={sites}/new.csv"})
    results = analysis.load(sites / "out")
    run_id = results.runs.run_id[0]
    model = cbmcore.open_run(sites / "out", run_id)
    rows = pd.read_csv(sites / "new.csv")
    guesses = [model.predict(features).guess for features in rows.filter(like="feature:").to_numpy()]
    stored = results.metrics.query("run_id == @run_id and metric == 'on[site]_accuracy'").value.item()
    assert stored == pytest.approx((rows.label == guesses).mean())

    table = results.table(metrics={"accuracy": "A", "correction_auc@random": "Area"}, split=["test", "site"])
    assert list(table.cells) == ["Model", "A, test", "Area, test", "A, site", "Area, site"]
    assert [cell.bold for cell in table.cells["A, site"]] == [False, True]
    assert table.cells["A, site"][1].mean < table.cells["A, test"][1].mean - 5
    tables = analysis.tables(results)
    assert tables["test/ablations"]["On site"].item() > 20
    assert tables["test/test_set_1"]["Accuracy (%)"][1] == pytest.approx(table.cells["A, site"][1].mean)
    assert report.main([str(sites / "out")]) == 0
    assert str(sites) not in (sites / "out/report/index.html").read_text()


def test_rows_that_a_run_was_trained_or_tuned_on_are_left_out_of_a_further_set(sites):
    run(sites, "out", ARMS[:1], **{"data.test_sets": str(sites / "mixed.csv")})
    counts = analysis.load(sites / "out").metrics.query("split == 'test'").groupby("metric", observed=True).value.max()
    assert counts["on[mixed]_samples"] == 300 + counts["samples"]


def test_a_set_is_added_or_changed_without_training(sites):
    def accuracy():
        return analysis.load(sites / "out").table("good", "accuracy", split="site").to_frame()["Accuracy (%)"].item()

    run(sites, "out")
    assert "6 run(s) evaluated" in invoke("evaluate", sites / "out", "--test-set", f"site={sites}/new.csv")
    assert "0 run(s) evaluated" in invoke("evaluate", sites / "out", "--test-set", f"site={sites}/new.csv")
    added = accuracy()
    assert run(sites, "out").evaluated == []
    assert accuracy() == added

    frame = pd.read_csv(sites / "new.csv")
    frame.assign(label=np.roll(frame.label, 1)).to_csv(sites / "new.csv", index=False)
    schedule = run(sites, "out")
    assert (len(schedule.trained), len(schedule.evaluated)) == (0, 6)
    assert accuracy() < added - 20


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("site=gone.csv", "The test set site: .*does not exist"),
        ("test=x.csv", "can't name a set"),
        ("noise=0.1", "images"),
    ],
)
def test_a_bad_set_is_refused_before_any_work(entry, words, sites):
    with pytest.raises(UserError, match=words):
        run(sites, "out", **{"data.test_sets": entry})
    assert not (sites / "out").exists()


def test_each_value_of_test_noise_is_a_test_set_of_the_one_run(tmp_path):
    base = {"data.name": "toy_birds", "data.samples": 480, "data.max_classes": 4, "train.epochs": 8}
    arm = Arm("a", {"model.name": "cbm"}, {"data.test_noise": [0.2, 0.9]}, {"train.lr": LogUniform(3e-3, 1e-2)})
    prepared = []

    def note(schedule):
        prepared.extend(job.config["data.test_sets"] for job in sharing_caches(u.job for u in schedule.upcoming()))

    study = Study("?", [arm], base | {"train.batch_size": 8}, 1, samples=2)
    assert len(sweep_here(study, tmp_path, before_each=note, keep="none").trained) == 2 + 1
    assert prepared[0] == "noise=0.2,noise=0.9"  # Before the search, so that no worker waits for the noisy features.
    results = analysis.load(tmp_path)
    (line,) = results.curves(against="data.test_noise").axes[0].lines
    assert list(line.get_xdata()) == [0, 0.2, 0.9]
    assert line.get_ydata()[0] > line.get_ydata()[2] + 20
    assert "test/against_test_noise" in analysis.figures(results)


def test_a_table_across_studies_is_paired_only_where_the_test_rows_are_the_same(sites):
    def bold(*folders, **choice):
        table = analysis.load(*(sites / folder for folder in folders)).table(metrics={"accuracy": "A"}, **choice)
        return {label: cell.bold for label, cell in zip(table.cells.Model, table.cells.A, strict=True)}

    run(sites, "a", ARMS[:1], "first", **{"data.test_sets": f"site={sites}/new.csv"})
    run(sites, "b", [Arm("good", {"train.lr": 1e-4})], "second", **{"data.test_sets": f"site={sites}/mixed.csv"})
    run(sites, "c", ARMS[1:], "third", **{"data.split_seed": 1, "data.test_sets": f"site={sites}/new.csv"})
    assert bold("a", "b") == {"first/good": True, "second/good": False}
    assert bold("a", "b", arms={"second/good": "B", "first/good": "A"}) == {"B": False, "A": True}
    assert bold("a", "c") == {"good": False, "poor": False}
    assert bold("a", "c", split="site") == {"good": True, "poor": False}
    assert not any(bold("a", "b", split="site").values())
