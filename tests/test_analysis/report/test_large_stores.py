"""A large store is read through an index, and reported in less detail. Here, six runs count as large."""

import shutil

import pandas as pd
import pytest

import analysis
from analysis.report import large_studies
from cbmcore.store import index
from sweeps import Arm, Study

from support import invoke, sweep_here

KEYS = {"data.name": "table", "model.name": "cbm", "train.epochs": 6, "eval.policies": "prefix"}
STUDY = Study("?", [Arm("cbm", grid={"train.lr": [1e-5, 0.05, 1e-4]})], KEYS, seeds=2)


@pytest.fixture(scope="module")
def swept(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    sweep_here(STUDY, folder, data=table)
    return folder


@pytest.fixture
def store(swept, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "LEAST_RUNS", 6)
    monkeypatch.setattr(large_studies, "MOST_RUNS", 5)
    monkeypatch.setattr(large_studies, "MOST_CONFIGS", 1)
    large_studies.load_for_report([shutil.copytree(swept, tmp_path / "store")], False, False)
    return tmp_path / "store"


def values(metrics):
    return sorted(map(str, metrics[["run_id", "split", "metric", "level", "value"]].to_numpy().tolist()))


def test_the_index_stands_in_for_the_runs_files(store, monkeypatch):
    monkeypatch.delattr(index, "read_rows")
    assert values(analysis.load(store).metrics) == values(pd.read_parquet(store / "metrics"))


def test_an_index_that_is_outdated_or_cut_short_changes_nothing(store):
    invoke("evaluate", store, "--metric", "cka")
    stored = values(pd.read_parquet(store / "metrics"))
    assert values(analysis.load(store).metrics) == stored
    assert "cka" in str(stored)
    file = store / "index/runs.parquet"
    file.write_bytes(file.read_bytes()[:100])
    assert values(analysis.load(store).metrics) == stored


def test_only_the_config_that_is_best_on_validation_is_read_in_full(store):
    results = large_studies.load_for_report([store], False, False)
    best = set(results.runs.run_id[results.runs["train.lr"] == 0.05])
    assert set(results.interventions.run_id) == best
    assert results.metrics.run_id.nunique() == 6
    assert "--every-config" in results.notices[-1]
    assert large_studies.load_for_report([store], False, True).interventions.run_id.nunique() == 6
