"""Stored predictions, and the metrics for imbalanced data, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import analysis
import cbmcore
from cbmcore import Dataset, Variable, Vectors
from cbmcore.evaluation.metrics.ranking import Ranked
from cbmcore.evaluation.metrics.task import macro_f1
from cbmcore.evaluation.outputs import predictions
from sweeps import Arm, Study

from support import blobs, sweep_here

BASE = {"data.name": "table", "model.name": "matryoshka", "train.epochs": 8, "train.lr": 0.03}


def swept(frame, folder, **keys):
    frame.to_csv(folder / "table.csv", index=False)
    sweep_here(Study("?", [Arm("a")], BASE | keys, seeds=1), folder / "out", data=folder / "table.csv")
    return analysis.load(folder / "out")


def value_of(results, metric, level, split="test"):
    return results.metrics.query("metric == @metric and level == @level and split == @split").value.item()


@pytest.fixture(scope="module", params=["eight classes, one absent", "two classes"])
def imbalanced(request, tmp_path_factory):
    """With unknown cells, a categorical concept, a constant one and a continuous nuisance."""
    rng, frame = np.random.default_rng(0), blobs(900)
    frame["split"] = np.where((np.arange(900) < 600) | (frame.label == "class 5"), "train", "test")
    frame["shape"] = np.array(["round", "flat", "long"])[frame["a::c0"] + frame["a::c1"]]
    frame["never"], frame["nuisance:age"] = 0, rng.normal(50, 9, 900).round(1)
    frame["a::c2"] = frame["a::c2"].where(rng.random(900) > 0.2)
    if request.param == "two classes":
        frame["label"] = np.where(frame.label == "class 7", "ill", "well")
    return frame, swept(frame, tmp_path_factory.mktemp("imbalanced"))


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
def test_task_metrics_and_tables_equal_scikit_learns_on_the_stored_predictions(imbalanced):
    frame, results = imbalanced
    test = results.predictions.query("split == 'test' and level == 10")
    truth, predicted = frame.label[test["sample"]].to_numpy(), test.predicted.astype(str).to_numpy()
    assert (truth == test.target).all()
    classes, probabilities = list(test.classes.iloc[0]), np.stack(test.probabilities)
    present = [name for name in classes if name in truth]
    assert len(present) in (2, 7)
    if len(classes) == 2:
        positive = results.runs.positive.item()
        is_flagged = probabilities[:, classes.index(positive)] > value_of(results, "threshold", 10)
        assert (is_flagged == (predicted == positive)).all()
    else:
        assert (np.array(classes)[probabilities.argmax(1)] == predicted).all()
    confidence = probabilities[np.arange(len(truth)), list(map(classes.index, predicted))]
    areas = {name: metrics.roc_auc_score(truth == name, probabilities[:, classes.index(name)]) for name in present}
    precisions = [
        metrics.average_precision_score(truth == name, probabilities[:, classes.index(name)]) for name in present
    ]
    bins = pd.DataFrame({"gap": confidence - (predicted == truth)}).groupby(np.ceil(15 * confidence))
    expected = {
        "auroc": np.mean(list(areas.values())),
        "average_precision": np.mean(precisions),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
        "task_ece": bins.gap.sum().abs().sum() / len(truth),
    }
    assert {name: value_of(results, name, 10) for name in expected} == pytest.approx(expected, abs=1e-6)

    tables = analysis.tables(results)
    by_class = tables["test/by_class"].set_index("Class").loc[classes]
    scores = metrics.precision_recall_fscore_support(truth, predicted, labels=classes, zero_division=np.nan)
    expected = np.where(scores[3] > 0, scores[:3], np.nan)  # A class without samples isn't scored.
    np.testing.assert_allclose(by_class[["Precision", "Recall", "F1"]].astype(float).T / 100, expected)
    assert by_class.Samples.tolist() == scores[3].tolist()
    assert (by_class.AUROC.dropna() / 100).to_dict() == pytest.approx(areas)
    confusion = tables["test/confusion"].filter(like="As ").to_numpy()
    assert confusion.tolist() == metrics.confusion_matrix(truth, predicted, labels=classes).tolist()
    assert "test/confusion" in analysis.figures(results)


def test_accuracy_by_nuisance_and_the_worst_group(imbalanced):
    frame, results = imbalanced
    test = results.predictions.query("split == 'test' and level == 10").set_index("sample")
    samples = frame.assign(right=100.0 * (test.predicted == test.target)).dropna(subset="right")
    tables = analysis.tables(results)
    by_value, worst = tables["test/by_nuisance"], tables["test/worst_group"].set_index("Nuisance")
    expected = samples.groupby("nuisance:camera").right.mean()
    assert by_value.query("Nuisance == 'camera'").set_index("Value")["Accuracy (%)"].to_dict() == pytest.approx(
        expected.to_dict()
    )
    assert worst.loc["camera", "Accuracy by value (%)"] == pytest.approx(expected.min())
    assert worst.loc["camera", "Worst value"].startswith(expected.idxmin())
    crossed = samples.groupby(["nuisance:camera", "label"]).right.mean()
    assert worst.loc["camera", "Accuracy by value and class (%)"] == pytest.approx(crossed.min())
    for _, row in by_value.query("Nuisance == 'age'").iterrows():
        low, high = map(float, row.Value.split(" to "))
        assert row["Accuracy (%)"] == pytest.approx(samples.right[samples["nuisance:age"].between(low, high)].mean())


def test_concept_metrics_equal_scikit_learns_on_the_stored_probabilities(imbalanced):
    frame, results = imbalanced
    expected = {}
    for concept, rows in results.concept_predictions.query("split == 'test'").groupby("concept", observed=True):
        table = rows.pivot(index="sample", columns="category", values="predicted").dropna(axis=1)
        predicted = table.idxmax(axis=1).astype(str) if concept == "shape" else (table[""] > 0.5).astype(int)
        truth = frame[concept][table.index].dropna()
        assert rows.truth.isna().any() == (concept == "a::c2")
        expected[concept] = metrics.f1_score(truth, predicted[truth.index], average="macro")
    by_concept = analysis.tables(results)["test/by_concept"].set_index("Concept")
    assert (by_concept["Macro F1"] / 100).to_dict() == pytest.approx(expected)
    assert value_of(results, "concept_macro_f1", 10) == pytest.approx(np.mean(list(expected.values())))
    assert pd.isna(by_concept.AUROC["never"])


def test_predictions_and_scores_give_every_stored_accuracy_exactly(imbalanced):
    _, results = imbalanced
    assert "predictions" not in vars(analysis.load(results.files.copy().popitem()[1].folder.location))
    for (split, level), rows in results.predictions.groupby(["split", "level"], observed=True):
        assert (rows.predicted == rows.target).mean() == value_of(results, "accuracy", level, split)
        assert (rows.corrected == rows.target).mean() == value_of(results, "corrected_accuracy", level, split)
    scores = results.read("sample_scores").query("metric not in ('samples', 'prefix_curve')")
    assert {"corrected_accuracy_full", "correction_auc@random", "auroc", "macro_f1"} <= set(scores.metric)
    for row in scores.itertuples():
        assert np.nanmean(row.scores, dtype=float) == pytest.approx(value_of(results, row.metric, row.level), abs=1e-6)


def test_scores_are_each_samples_effect_on_a_metric_that_is_no_mean():
    """Leaving one sample out moves the value by (value − its score) / (N − 1), to first order."""
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(4, (2000,), generator=generator)
    predicted = torch.where(torch.rand(2000, generator=generator) < 0.6, target, 0)
    signal = (target == 1) + torch.randn(2000, generator=generator)

    def ranked(rows):
        return Ranked(signal[rows], target[rows] == 1, torch.tensor(True))

    everything = torch.arange(2000)
    cases = [
        (lambda rows: macro_f1(predicted[rows], target[rows], 4).value, macro_f1(predicted, target, 4).scores()),
        (lambda rows: ranked(rows).auroc().item(), ranked(everything).auroc_scores()),
    ]
    for metric, scores in cases:
        jackknife = [2000 * metric(everything) - 1999 * metric(everything != i) for i in range(20)]
        assert scores[:20].tolist() == pytest.approx(jackknife, abs=0.01)


def test_above_20_classes_the_top_five_and_the_true_one_are_kept_and_large_tables_are_rounded(tmp_path, monkeypatch):
    monkeypatch.setattr(predictions, "EXACT_CELLS_UP_TO", 0)
    results = swept(blobs().assign(label=[f"kind {i % 24}" for i in range(600)]), tmp_path)
    seen = cbmcore.open_run(tmp_path / "out", results.runs.run_id[0]).observe("test")
    exact = pd.DataFrame(seen.output().softmax(1), seen.rows, seen.dataset.target.values)
    rows = results.predictions.query("split == 'test' and level == 8")
    assert set(map(len, rows.classes)) == {5, 6}
    for row in rows.itertuples():
        assert set(row.classes) == {*exact.loc[row.sample].nlargest(5).index, row.target}
        assert row.probabilities.tolist() == exact.loc[row.sample, row.classes].tolist()
    stored = results.concept_predictions.query("split == 'test'").predicted.to_numpy().reshape(-1, 8)
    assert 0 < np.abs(stored - seen.probabilities.numpy()).max() < 2e-3
    assert ((stored > 0.5) == (seen.probabilities > 0.5).numpy()).all()


def test_a_continuous_target_is_stored_in_its_own_units(tmp_path):
    frame = blobs().assign(label=lambda frame: 100 + 7.5 * frame["feature:0"] + frame["feature:1"])
    results = swept(frame, tmp_path)
    test = results.predictions.query("split == 'test' and level == 8")
    assert test.target.tolist() == pytest.approx(frame.label[test["sample"]].tolist())
    assert metrics.r2_score(test.target, test.predicted) == pytest.approx(value_of(results, "r2", 8), abs=1e-5)
    assert metrics.root_mean_squared_error(test.target, test.corrected) == pytest.approx(
        value_of(results, "corrected_rmse", 8), abs=1e-4
    )


def test_images_have_their_paths_and_a_key_turns_predictions_off(generated, tmp_path):
    study = Study("?", [Arm("a")], {"data.name": "cub", "model.name": "cbm", "train.epochs": 1}, seeds=1)
    keys = {"backbone.name": "resnet10t", "backbone.pretrained": False, "backbone.image_size": 32}
    sweep_here(study, tmp_path, data=generated("cub"), pinned=keys | {"eval.predictions": False})
    assert not list(tmp_path.glob("*predictions"))
    assert not (tmp_path / "sample_scores").exists()
    assert sweep_here(study, tmp_path, data=generated("cub"), pinned=keys).trained == []
    rows = analysis.load(tmp_path).predictions
    assert rows.path.astype(str).tolist() == [f"{row.target}/{row.sample}.jpg" for row in rows.itertuples()]
    run = cbmcore.open_run(tmp_path, rows.run_id[0][:8])
    assert run.predict(generated("cub") / "CUB_200_2011/images" / rows.path[0]).label == rows.predicted[0]


def test_a_registered_dataset_with_an_unnamed_binary_target_and_groups_is_swept(tmp_path):
    @cbmcore.register_dataset("corner")
    class Corner(cbmcore.DataSource):
        points: int = 100

        def read(self, path):
            inputs = np.random.default_rng(0).normal(size=(self.points, 2))
            concepts, split = (Variable("right"), Variable("up")), np.zeros(self.points)
            subjects = [f"subject {i // 4}" for i in range(self.points)]
            return Dataset(
                Vectors(inputs), concepts, inputs > 0, Variable("y"), (inputs > 0).all(1), split, groups=subjects
            )

    keys = {"data.name": "corner", "data.points": 400, "model.name": "cbm", "train.lr": 0.1}
    sweep_here(Study("?", [Arm("a")], keys, seeds=1), tmp_path)
    results = analysis.load(tmp_path)
    assert value_of(results, "balanced_accuracy", 2) > 0.85
    assert value_of(results, "samples", 2) == 100
    assert set(results.predictions.target) == {"0", "1"}
    assert (results.predictions.groupby(results.predictions["sample"] // 4).group.nunique() == 1).all()
    with pytest.raises(cbmcore.UserError, match="'y' holds the indices 0 to 2, but its 2 values"):
        Dataset(Vectors(np.zeros((3, 1))), (), np.zeros((3, 0)), Variable.numbered("y", 2), [0, 1, 2], [0, 0, 0])
