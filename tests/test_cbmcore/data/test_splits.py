"""Subjects and folds."""

from dataclasses import replace

import numpy as np
import pytest

import analysis
import cbmcore
from cbmcore import Dataset, Variable, Vectors
from cbmcore.data.dataset import TEST
from cbmcore.data.splits import cut, with_fold
from sweeps import Arm, Choice, Study

from support import blobs, sweep_here


def random_subjects(seed):
    """Subjects of 1 to 12 rows and mostly one class, of which one is rare."""
    rng = np.random.default_rng(seed)
    count = rng.integers(120, 400)
    groups = rng.permutation(np.repeat(np.arange(count), rng.integers(1, 13, count)))
    labels = rng.choice(3, count, p=[0.6, 0.28, 0.12])[groups]
    labels[rng.random(len(labels)) < 0.03] = 0
    values, inputs = np.zeros((len(labels), 1)), Vectors(rng.normal(size=(len(labels), 3)))
    return Dataset(inputs, (Variable("c"),), values, Variable("y"), labels, 0 * labels, groups=groups)


def keeps_subjects_whole(data):
    return len(set(zip(data.groups, data.split, strict=True))) == len(set(data.groups))


@pytest.mark.parametrize("seed", range(20))
def test_a_cut_keeps_subjects_whole_and_classes_in_proportion(seed):
    data = cut(random_subjects(seed), TEST, 0.25, seed)
    assert keeps_subjects_whole(data)
    assert abs(len(data.rows("test")) - 0.25 * len(data)) <= 6
    for label in range(3):
        own = data.split[data.labels == label] == TEST
        assert own.any()
        assert abs(own.sum() - 0.25 * len(own)) <= 18


@pytest.mark.parametrize("grouped", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_folds_test_each_row_once(seed, grouped):
    data, count = random_subjects(seed), 2 + seed % 5
    data = data if grouped else replace(data, groups=None)
    folds = [with_fold(data, count, fold, seed) for fold in range(count)]
    assert (sum(fold.split == TEST for fold in folds) == 1).all()
    assert not grouped or all(keeps_subjects_whole(fold) for fold in folds)
    per_class = np.array([np.bincount(fold.labels[fold.rows("test")], minlength=3) for fold in folds])
    assert per_class.min() > 0
    assert (np.ptp(per_class, axis=0) <= (0.15 * per_class.mean(0) + 20 if grouped else 2)).all()


def test_a_given_split_that_breaks_the_groups_is_refused(tmp_path):
    frame = blobs(80).assign(patient=np.arange(80) // 4, split=["train"] * 62 + ["test"] * 18)
    frame.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(cbmcore.UserError, match="1 of the 20 subjects of 'patient', with 4 rows"):
        cbmcore.load("table", tmp_path / "t.csv", group="patient")


def test_folds_are_one_comparison_and_no_search_sees_the_rows_that_its_winner_is_tested_on(tmp_path):
    file = tmp_path / "t.csv"
    blobs().assign(patient=np.arange(600) // 5).to_csv(file, index=False)
    keys = {"data.name": "table", "data.group": "patient", "data.folds": 3, "model.name": "cbm", "train.epochs": 3}
    study = Study("?", [Arm("a", search={"train.lr": Choice(0.01, 0.03)}), Arm("b")], keys, seeds=1, samples=2)
    sweep_here(study, tmp_path / "out", data=file, keep="all")
    results = analysis.load(tmp_path / "out")
    assert analysis.tables(results)["test/matryoshka_table_1"]["Accuracy (%) n"].tolist() == [3, 3, 3]
    tested = results.predictions.merge(results.runs[["run_id", "arm"]]).query("split == 'test' and arm == 'a'")
    assert sorted(tested["sample"]) == list(range(600))
    for _, search in results.runs[results.runs.arm == "a"].groupby("search_id"):
        winner = search.run_id[search.role == "replicate"].item()
        subjects = set(tested["sample"][tested.run_id == winner] // 5)
        for trial in search.run_id[search.role == "search"]:
            seen = cbmcore.open_run(tmp_path / "out", trial).dataset
            assert subjects.isdisjoint(np.flatnonzero(seen.split != TEST) // 5)


def test_a_users_dataset_may_have_keys_of_its_own_with_the_same_names():
    @cbmcore.register_dataset("own")
    class Own(cbmcore.DataSource):
        concepts: int = 3
        folds: str = "none"

        def read(self, path):
            return replace(random_subjects(self.concepts), groups=None)

    assert len(cbmcore.load("own", concepts=4)) == len(random_subjects(4))
