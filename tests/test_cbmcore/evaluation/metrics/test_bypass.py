"""Bypass against its definition, and on models whose path around the concepts is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import cbmcore
from cbmcore.evaluation.catalogue import find_part
from cbmcore.evaluation.metrics.bypass import bypass_scores, concept_patterns
from cbmcore.evaluation.part import Context

from support import model_config


@pytest.mark.parametrize("seed", range(5))
def test_it_is_the_accuracy_lost_by_swapping_predictions(seed):
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 1, np.nan], (60, 3))
    predicted, labels = rng.integers(3, size=(2, 60))
    losses = []
    for i, row in enumerate(values):
        alike = [j for j, other in enumerate(values) if j != i and np.array_equal(row, other, equal_nan=True)]
        if alike:
            losses.append((predicted[i] == labels[i]) - np.mean(predicted[alike] == labels[i]))
    scores = bypass_scores(concept_patterns(values), predicted, labels)
    assert np.isfinite(scores).sum() == len(losses) < 60
    assert np.nanmean(scores) == pytest.approx(np.mean(losses))


def test_its_scores_give_an_interval_that_covers_the_closed_form():
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        patterns, labels = rng.integers(5, size=400), (rng.random(400) < 0.2).astype(int)
        scores = bypass_scores(patterns, labels ^ (rng.random(400) < 0.1), labels)
        covered.append(abs(scores.mean() - (0.9 - (0.2 * 0.26 + 0.8 * 0.74))) < 1.96 * scores.std() / 20)
    assert 0.93 <= np.mean(covered) <= 0.97


@pytest.fixture(scope="module")
def incomplete(tmp_path_factory):
    """Four classes from two bits, of which only the first is a concept."""
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=(1500, 3))
    frame = pd.DataFrame(bits + rng.normal(0, 0.1, bits.shape)).add_prefix("feature:")
    frame = frame.assign(c0=bits[:, 0], c1=bits[:, 2], label=[f"class {a}{b}" for a, b, _ in bits])
    table = tmp_path_factory.mktemp("bypass") / "t.csv"
    frame.to_csv(table, index=False)
    return table


def trained(model, table):
    return cbmcore.train(model_config(model, table) | {"train.epochs": 15, "train.lr": 0.05}, table)


@pytest.mark.parametrize(("model", "expected"), [("hard", 0), ("hybrid", 0.5), ("pcbm_h", 0.5), ("evidence", 0.5)])
def test_a_side_channel_moves_it(model, expected, incomplete):
    values = cbmcore.evaluate(trained(model, incomplete), metrics=["bypass"])
    assert [values["bypass", 2], values["corrected_bypass", 2]] == pytest.approx([expected] * 2, abs=0.05)


def test_columns_that_no_head_reads_do_not_move_it(incomplete, monkeypatch):
    seen = trained("cbm", incomplete).observe("test")

    def measured(observed):
        return [m.value for m in find_part("bypass").compute(observed, Context(lambda split: observed))]

    before = measured(seen)
    wide = seen.truth.target[:, None, None] * torch.rand(1, 2, 15)
    monkeypatch.setattr(seen.model, "representation", lambda state: torch.cat([state[..., None], wide], 2))
    assert len(before) == 2
    assert measured(replace(seen)) == before
    assert measured(seen.take(torch.arange(20))) == []
