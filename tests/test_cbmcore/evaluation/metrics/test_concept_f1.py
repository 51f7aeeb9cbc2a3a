"""Concept F1 against scikit-learn and the bootstrap, and the reference that needs no concept predictor."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

import cbmcore
from cbmcore.evaluation.metrics.concept_f1 import ConceptF1, commonest_values

from support import answered, blobs, model_config


def trained(frame, folder):
    frame.to_csv(folder / "table.csv", index=False)
    return cbmcore.train(model_config("cbm", folder / "table.csv") | {"train.epochs": 3}, folder / "table.csv")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    frame = answered(blobs(1500), 0.8, 0.1)
    frame["a::c0"] = frame["a::c0"].where(frame.index % 3 > 0)
    frame["a::c1"] = np.array(["red", "green", "blue"])[frame.index % 8 % 3]
    return trained(frame, tmp_path_factory.mktemp("f1"))


def by_scikit_learn(truth, predicted):
    is_known = ~np.isnan(truth)
    return [f1_score(t[k], p[k], average="macro") for t, p, k in zip(truth.T, predicted.T, is_known.T, strict=True)]


def test_its_value_is_scikit_learns_and_its_samples_scores_give_the_bootstraps_error(run):
    seen = run.observe("test")
    truth = seen.dataset.concept_values[seen.rows][:, seen.order]
    predicted = seen.model.columns.decode(seen.probabilities)
    f1 = ConceptF1.of(seen, predicted)
    assert f1.of_concepts().tolist() == pytest.approx(by_scikit_learn(truth, predicted.numpy()))

    measurement = f1.measurement(8)
    scores = measurement.scores().numpy()
    resamples = torch.randint(len(truth), (400, len(truth)), generator=torch.Generator().manual_seed(0))
    resampled = [ConceptF1.of(seen.take(rows), predicted[rows]).measurement(8).value for rows in resamples]
    assert scores.mean() == pytest.approx(measurement.value, abs=1e-5)
    assert scores.std() / len(scores) ** 0.5 == pytest.approx(np.std(resampled), rel=0.15)


def test_a_classs_commonest_values_come_from_train(run):
    dataset = run.dataset
    table = commonest_values(run.observe("train")).numpy()
    for label, row in enumerate(table):
        rows = dataset.rows("train")[dataset.labels[dataset.rows("train")] == label]
        for value, column in zip(row, dataset.concept_values[rows][:, run.order].T, strict=True):
            assert (column == value).sum() == np.unique(column[~np.isnan(column)], return_counts=True)[1].max()


@pytest.mark.parametrize(("yes_if_true", "yes_if_false", "low", "high"), [(1, 0, 0.85, 1), (0.5, 0.5, 0.3, 0.56)])
def test_the_reference_is_high_only_where_the_class_gives_the_concepts(yes_if_true, yes_if_false, low, high, tmp_path):
    run = trained(answered(blobs(900), yes_if_true, yes_if_false), tmp_path)
    assert low < cbmcore.evaluate(run, metrics=["baselines"])["probe_concept_macro_f1", 8] <= high
