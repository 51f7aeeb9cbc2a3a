"""What each format version stored must open for good. The files in samples/ are never regenerated."""

import io
import json
import re
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import analysis
from analysis.render.formats import to_csv
from cbmcore import Predictor
from cbmcore.config.registry import is_builtin
from cbmcore.evaluation.catalogue import find_metric
from cbmcore.exporting.exporter import cut_to_budget
from cbmcore.exporting.weights import Weights
from cbmcore.store.schema import VERSION_KEY
from cbmcore.store.upgrades import built_in_specs, upgraded_row
from cbmcore.training.config import all_section_types
from cbmcore.training.loop import Trainer
from sweeps import Arm, LogUniform, Study
from sweeps.cli.export import export_run
from sweeps.protocols import AS_PUBLISHED

from support import SAMPLES, invoke, sweep_here

V1, V2, V3, V4 = (SAMPLES / f"v{version}" for version in (1, 2, 3, 4))
each_version = pytest.mark.parametrize("sample", [V1, V2, V3, V4], ids=lambda sample: sample.name)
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
    }
    | AS_PUBLISHED,
    seeds=2,
    samples=2,
)


def defaults():
    return {
        f"{section.__name__}.{name}": section.former_values().get(name, info.default)
        for section in all_section_types()
        if is_builtin(section)
        for name, info in section.model_fields.items()
    }


# The columns that version 1's report got wrong. All others must still have their values.
CORRECTED = {
    "minimal_table_3": "Authors' estimator",
    "minimal_table_4": "Authors' estimator",
    "spectral_ratio": "Runs|decay_rate|R²|r$|spectral_ratio|95% interval|α|Regime|Expected cost|Bound|Flat cost",
    "stopping_rule": "Fixed budget as accurate",
    "best": "Validation score",  # It couldn't rank flat against nested models.
    "decay_per_concept": "decay_rate",  # These hold a sentence where there is no number, and now have n/a.
    "search_importance": "Importance",
    "minimal_table_7": "Spearman ρ",
}
RENAMED = {
    "With those": "Accuracy with that many",
    "Wrong a run": "Errors in a run",
    "Full less matched": "Gain of the full head",
}


def assert_has_the_stored_values(table, file):
    """A later report may have more columns, and has renamed some."""
    stored = pd.read_csv(file)
    for old, new in RENAMED.items():
        stored.columns = stored.columns.str.replace(old, new)
    kept = [name for name in stored if not re.match(CORRECTED.get(file.stem, "$"), name)]
    pd.testing.assert_frame_equal(
        pd.read_csv(io.StringIO(to_csv(table)))[kept], stored[kept], check_exact=True, obj=file.name
    )


def test_the_stored_sweep_gives_the_stored_tables():
    tables = analysis.tables(analysis.load(V1 / "results"))
    files = list(V1.glob("tables/*.csv"))
    for file in files:
        assert_has_the_stored_values(tables[f"test/{file.stem}"], file)
    assert len(files) > 10


def test_run_ids_and_defaults_have_not_changed(tmp_path):
    """A run id leaves default values out, so a changed default would quietly reuse results of the old one."""
    assert json.loads((V1 / "defaults.json").read_text()).items() <= defaults().items()
    assert sweep_here(STUDY, shutil.copytree(V1 / "results", tmp_path / "results")).trained == []


def test_training_still_gives_the_stored_losses(tmp_path):
    sweep_here(STUDY, tmp_path)
    old, new = (pd.read_parquet(folder / "history").query("metric == 'loss'") for folder in (V1 / "results", tmp_path))
    both = old.merge(new, on=["run_id", "epoch"])
    assert len(both) >= 3 * 12
    assert both.value_y.tolist() == pytest.approx(both.value_x.tolist(), rel=5e-3)


@each_version
def test_the_stored_checkpoint_resumes(sample, tmp_path, monkeypatch):
    (file,) = shutil.copytree(sample / "checkpoints", tmp_path / "checkpoints").iterdir()
    done = int(safetensors.torch.load_file(file)["epochs_done"])
    trained, train_epoch = [], Trainer._epoch
    monkeypatch.setattr(Trainer, "_epoch", lambda self, *given: trained.append(self.done) or train_epoch(self, *given))
    assert sweep_here(STUDY, tmp_path, arms=("matryoshka",), seeds=1).trained == [file.stem]
    assert done > 0
    assert trained == list(range(done, 12))
    old, new = (pd.read_parquet(f / f"history/{file.stem}.parquet") for f in (sample / "results", tmp_path))
    assert new.query("metric == 'loss'").value.tolist() == pytest.approx(
        old.query("metric == 'loss'").value.tolist(), rel=5e-3
    )
    assert not file.exists()


def test_a_checkpoint_in_a_newer_format_is_refused_and_left_alone(tmp_path):
    (file,) = shutil.copytree(V1 / "checkpoints", tmp_path / "checkpoints").iterdir()
    newer = file.read_bytes().replace(b'"format_version":"1"', b'"format_version":"9"')
    file.write_bytes(newer)
    with pytest.raises(analysis.ResultsError, match=r"format version 9\. Upgrade cbmsweep"):
        sweep_here(STUDY, tmp_path, arms=("matryoshka",), seeds=1)
    assert file.read_bytes() == newer
    assert not list(tmp_path.glob("runs/*"))


def test_the_built_in_specs_still_say_what_version_1_meant():
    assert all(find_metric(name) == spec for name, spec in built_in_specs().items())


def test_a_version_1_store_gains_predictions_and_its_corrected_metrics(tmp_path):
    store = shutil.copytree(V1 / "results", tmp_path / "results")
    (weights,) = store.glob("weights/*")
    before = analysis.load(store)
    assert before.predictions.empty
    assert "1 run(s) evaluated" in invoke("evaluate", store, "--metric", "cka")
    after = analysis.load(store)
    test = after.predictions.query("split == 'test'")
    accuracy = (test.predicted == test.target).groupby(test.level).mean()
    stored = before.metrics[before.metrics.run_id == weights.stem].query("split == 'test' and metric == 'accuracy'")
    assert accuracy.to_dict() == dict(zip(stored.level, stored.value, strict=True))
    assert after.runs.finished.tolist() == before.runs.finished.tolist()
    # The other seed kept no weights, so its URR is of the version that was corrected.
    assert "the stored values of urr are out of date" in " ".join(after.notices)
    assert set(after.metrics.run_id[after.metrics.metric == "urr_task"]) == {weights.stem}


def test_resuming_a_version_1_store_recomputes_urr_where_it_can_and_hides_it_elsewhere(tmp_path):
    store = shutil.copytree(V1 / "results", tmp_path / "results")
    schedule = sweep_here(STUDY, store)
    assert (schedule.trained, schedule.evaluated) == ([], [file.stem for file in store.glob("weights/*")])
    results = analysis.load(store)
    assert set(results.metrics.run_id[results.metrics.metric == "urr_task"]) == set(schedule.evaluated)
    assert "the stored values of urr are out of date for 3 runs" in " ".join(results.notices)
    assert (
        to_csv(analysis.tables(results)["test/matryoshka_table_2"])
        == (V1 / "tables/matryoshka_table_2.csv").read_text()
    )
    assert len(sweep_here(STUDY, store, redo_outdated=True).trained) == 3
    assert analysis.load(store).notices == []


@pytest.mark.parametrize(("dataset", "training_version"), [("cub", 0), ("toy_birds", 1)])
def test_a_version_1_run_is_outdated_unless_its_data_was_drawn(dataset, training_version):
    row = pq.read_table(next(V1.glob("results/runs/*"))).to_pylist()[0]
    row |= {"data.name": dataset, "backbone.name": "small_cnn"}
    assert upgraded_row(row, 1, [])["training_version"] == training_version


@each_version
def test_the_stored_weights_and_export(sample, tmp_path):
    export_run(str(sample / "results"), None, 8, 0.9, tmp_path, trust="full")
    now, stored = (
        safetensors.torch.load_file(folder / "model.safetensors") for folder in (tmp_path, sample / "export")
    )
    torch.testing.assert_close({name: now[name] for name in stored}, stored)
    prediction = Predictor(sample / "export").predict(V1 / "bird.png")
    expected = json.loads((sample / "bird.json").read_text())
    assert prediction.label == expected["label"]
    assert prediction.probability == pytest.approx(expected["probability"], abs=1e-4)


@pytest.mark.parametrize("sample", [V1, V2, V3], ids=lambda sample: sample.name)
def test_an_old_export_takes_answers_as_facts_and_a_new_one_from_the_same_weights_weighs_them(sample, tmp_path):
    export_run(str(sample / "results"), None, 8, 0.9, tmp_path / "weighed")
    export_run(str(sample / "results"), None, 8, 0.9, tmp_path / "full", trust="full")
    old, weighed, full = map(Predictor, (sample / "export", tmp_path / "weighed", tmp_path / "full"))
    answers = dict.fromkeys(old.concept_names, "yes")
    as_before, now, as_facts = (model.predict(V1 / "bird.png", answers) for model in (old, weighed, full))
    assert as_facts.concepts == as_before.concepts
    assert now.concepts != as_before.concepts


class TestPaddedEvidence:
    """Version 3 padded every concept of `evidence` to the widest."""

    folder = V3 / "evidence"
    expected = json.loads((folder / "expected.json").read_text())

    def test_its_export_predicts_as_it_did(self):
        prediction = Predictor(self.folder / "export").predict(self.expected["sample"], self.expected["answers"])
        assert prediction.probabilities == pytest.approx(self.expected["probabilities"], abs=1e-5)

    def test_its_weights_export_to_the_same_model(self):
        weights = Weights.from_bytes((self.folder / "weights.safetensors").read_bytes(), "weights")
        model = Predictor(cut_to_budget(weights, None, 0.9, {}, trust="full"))
        prediction = model.predict(self.expected["sample"], self.expected["answers"])
        assert prediction.probabilities == pytest.approx(self.expected["probabilities"], abs=1e-5)

    def test_its_checkpoint_resumes_to_the_same_losses(self, tmp_path):
        (file,) = shutil.copytree(self.folder / "checkpoints", tmp_path / "checkpoints").iterdir()
        model = {"model.name": "evidence", "model.encoder_hidden": 4, "model.bins": 3, "model.side_probe": False}
        training = {"train.epochs": 8, "train.lr": 0.03, "train.batch_size": 32, "train.keep": "best"}
        study = Study("?", [Arm("evidence")], {"data.name": "table"} | model | training, 1)
        assert sweep_here(study, tmp_path, data=self.folder / "dataset.yaml").trained == [file.stem]
        losses = pd.read_parquet(tmp_path / "history").query("metric == 'loss'").value.tolist()
        assert losses[:4] == self.expected["losses"][:4]
        assert losses == pytest.approx(self.expected["losses"], rel=2e-3)


class TestTwoClassesOfVersion3:
    """Version 3 had one threshold on the heads' own log odds, and a calibration without an intercept."""

    folder = V3 / "two_classes"
    expected = json.loads((folder / "expected.json").read_text())

    def assert_answers_as_it_did(self, model):
        for sample, answers, label, risk, check_next in self.expected:
            said = model.predict(sample, answers)
            assert (said.guess, list(said.check_next)) == (label, check_next)
            assert said.probabilities["benign"] == pytest.approx(risk, abs=1e-5)

    def test_its_export(self):
        self.assert_answers_as_it_did(Predictor(self.folder / "export"))

    def test_its_weights_without_their_data(self):
        weights = Weights.from_bytes((self.folder / "weights.safetensors").read_bytes(), "weights")
        self.assert_answers_as_it_did(Predictor(cut_to_budget(weights, None, 0.9, {}, trust="full")))


@pytest.mark.parametrize("sample", [V2, V3, V4], ids=lambda sample: sample.name)
def test_a_store_with_a_record_opens_whole_and_needs_no_training(sample, tmp_path):
    store = shutil.copytree(sample / "results", tmp_path / "results")
    results = analysis.load(store)
    assert (len(results.runs), len(results.records), results.problems) == (4, 1, [])
    for name in ("metrics", "history", "interventions", "predictions", "concept_predictions", "breakdowns"):
        assert len(getattr(results, name)) == len(pd.read_parquet(store / name)) > 0
    assert_has_the_stored_values(analysis.tables(results)["test/best"], sample / "best.csv")
    assert sweep_here(STUDY, store, seeds=1).trained == []


def test_runs_that_format_3_stored_for_test_noise_still_give_their_table():
    table = analysis.tables(analysis.load(V3 / "twins"))["test/against_test_noise"]
    assert_has_the_stored_values(table, V3 / "twins/against_test_noise.csv")
    assert table["data.test_noise"].tolist() == ["0", "0.5"]


def rate(trial):
    return {"train.lr": trial.suggest_float("rate", 0.01, 0.1)}


STAGED = Study(
    "The stored sample of a search function, a parent and a further test set.",
    [Arm("first", search=rate), Arm("second", {"train.start_from": "#first"})],
    {"data.name": "toy_birds", "data.samples": 240, "data.max_classes": 4, "backbone.image_size": 8}
    | {"model.name": "cbm", "model.top_k": 4, "train.epochs": 2, "data.test_sets": "noise=0.5"}
    | {"eval.policies": "", "eval.metrics": "", "eval.predictions": False},
    seeds=1,
    samples=2,
)


def test_a_search_function_a_parent_and_a_test_set_of_format_4_need_no_work(tmp_path):
    store = shutil.copytree(V4 / "staged", tmp_path / "staged")
    schedule = sweep_here(STAGED, store)
    assert (schedule.trained, schedule.evaluated, schedule.total) == ([], [], 4)
    assert analysis.load(store).table(split="noise 0.5").to_frame()["Accuracy (%)"].notna().all()


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    file = next(shutil.copytree(V1 / "results", tmp_path / "results").glob("runs/*"))
    pq.write_table(pq.read_table(file).replace_schema_metadata({VERSION_KEY: "99"}), file)
    assert "Upgrade cbmsweep" in analysis.load(tmp_path).problems[0]
    with pytest.raises(analysis.ResultsError, match="Upgrade cbmsweep"):
        sweep_here(STUDY, tmp_path / "results")
