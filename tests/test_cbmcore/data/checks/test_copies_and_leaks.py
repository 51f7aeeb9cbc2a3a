"""Noise must score at chance, however its rows repeat and whatever its subjects are called."""

import shutil

import numpy as np
import pandas as pd
import pytest

import cbmcore
from cbmcore import UserError
from cbmcore.built_in import MODELS
from cbmcore.data.dataset import TEST

from support import blobs, model_config, noise, photo_table


def saved(frame, folder):
    frame.to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


def by_memory(dataset):
    """The test accuracy of the nearest training row's class, which is all that a leak needs."""
    train, test, values = dataset.rows("train"), dataset.rows("test"), dataset.inputs.values
    nearest = np.square(values[test, None] - values[train]).sum(2).argmin(1)
    return (dataset.labels[train[nearest]] == dataset.labels[test]).mean()


def with_subjects(rng, subjects=150, name="patient_id", style="P{:03d}"):
    """Each subject has several rows, which share its class and differ a little in their features."""
    sizes = rng.integers(2, 8, subjects)
    frame = noise(subjects, rng.integers(1000)).assign(
        **{name: [style.format(n) for n in rng.permutation(subjects) + 100]}
    )
    frame = frame.loc[frame.index.repeat(sizes)].reset_index(drop=True)
    features = frame.filter(like="feature:")
    return frame.assign(**(features + rng.normal(0, rng.uniform(0.05, 0.4), features.shape)).round(4))


@pytest.mark.parametrize("seed", range(24))
def test_noise_with_repeats_or_subjects_is_refused_or_scores_at_chance(seed, tmp_path):
    rng = np.random.default_rng(seed)
    name = "".join(rng.choice(list("abcdefghijklmnop"), 5))
    frame = with_subjects(rng, name=name, style=rng.choice(["{}", "P{}", "{}-x", "{}.0"]))
    if seed % 3 == 0:
        frame = pd.concat([noise(150, seed)] * int(rng.integers(2, 6)))
    table = saved(frame.sample(frac=1, random_state=seed) if seed % 2 else frame, tmp_path)
    keys = [{}, {"folds": 4, "draw": 1}][rng.integers(2)]
    assert by_memory(cbmcore.load("table", table, group="none", ignore=name if name in frame else "", **keys)) > 0.75
    if name in frame:
        with pytest.raises(UserError, match=rf"need a role.*\n.*'{name}' \(150 values"):
            cbmcore.load("table", table, **keys)
        keys["group"] = name
    dataset = cbmcore.load("table", table, **keys)
    assert by_memory(dataset) < 0.72  # With 37 test subjects, that is 2.5 standard errors.
    assert len(set(zip(dataset.groups, dataset.split, strict=True))) == len(set(dataset.groups))
    assert name not in [concept.name for concept in dataset.concepts]


@pytest.mark.parametrize("seed", range(10))
def test_an_ordinary_table_is_not_bothered(seed, tmp_path):
    rng, frame = np.random.default_rng(seed), blobs(800, seed)
    level = frame.label.str[-1].astype(int)
    frame["concept:age"] = (30 + 4 * level + rng.normal(0, 5, 800)).round().astype(int)
    frame["ward"], frame["postcode"] = rng.choice([f"w{n}" for n in range(14)], 800), rng.integers(1000, 1200, 800)
    frame["case_id"] = [f"k{row}" if row % 5 else "" for row in range(800)]
    dataset = cbmcore.load("table", saved(frame, tmp_path), ignore="case_id,postcode")
    assert dataset.groups is None
    assert dataset.notes == dataset.cautions == ()


def test_a_trained_model_scores_at_chance_on_repeated_noise(tmp_path):
    table = saved(pd.concat([noise(200)] * 5), tmp_path)
    config = {
        "data.name": "table",
        "model.name": "cbm",
        "model.encoder_hidden": 64,
        "model.concept_weight": 0.01,
        "train.lr": 0.03,
    }
    leaky, kept = (
        cbmcore.evaluate(cbmcore.train(config | keys, table))["accuracy", 2] for keys in ({"data.group": "none"}, {})
    )
    assert leaky > 0.85
    assert kept < 0.7


def test_copies_across_a_given_split_are_counted_and_left_out_of_the_scores(tmp_path):
    frame = noise(100).assign(split=["train"] * 60 + ["val"] * 20 + ["test"] * 20)
    dataset = cbmcore.load("table", saved(pd.concat([frame, frame[:7].assign(split="test")]), tmp_path))
    assert np.bincount(dataset.split).tolist() == [60, 20, 20]
    assert "7 of 27 test rows" in dataset.notes[0]


def test_equal_texts_and_equal_image_bytes_stay_together(tmp_path):
    texts = noise(200, features=0).assign(review=[f"text {row % 50}" for row in range(200)])
    dataset = cbmcore.load("table", saved(texts, tmp_path), text="review", conflicts="keep")
    assert len(set(zip(dataset.inputs.values, dataset.split, strict=True))) == 50
    table = photo_table(tmp_path)
    images = pd.read_csv(table).image
    for row in range(48):
        shutil.copy(tmp_path / images[row], tmp_path / images[row + 48])
    dataset = cbmcore.load("table", table, conflicts="keep")
    assert (dataset.split[:48] == dataset.split[48:]).all()
    assert (dataset.split == TEST).any()


def test_a_given_split_through_subjects_is_refused_with_the_key_that_goes_on(tmp_path):
    frame = with_subjects(np.random.default_rng(0), name="mrn")
    table = saved(frame.assign(split=np.where(frame.index % 4, "train", "test")), tmp_path)
    with pytest.raises(UserError, match=r"subjects of 'mrn'.*data.folds=5.*data.group=none"):
        cbmcore.load("table", table, group="mrn")
    assert cbmcore.load("table", table, group="mrn", folds=5).groups is not None


def test_a_share_of_the_rows_keeps_its_concepts_spread_over_the_classes(table):
    whole, few, fewer = (cbmcore.load("table", table, concept_fraction=share) for share in (1, 0.1, 0.05))
    labelled = few.labelled(few.rows("train"))
    assert len(labelled) == round(0.1 * len(whole.rows("train")))
    assert np.ptp(np.bincount(few.labels[labelled])) <= 1
    assert set(fewer.labelled(fewer.rows("train"))) < set(labelled)
    kept = [*labelled, *few.rows("val"), *few.rows("test")]
    assert np.array_equal(few.concept_values[kept], whole.concept_values[kept])
    assert np.array_equal(few.labels, whole.labels)
    other = cbmcore.load("table", table, concept_fraction=0.1, split_seed=1)
    assert set(other.labelled(other.rows("train"))) != set(labelled)


@pytest.mark.parametrize("name", [name for name, model in MODELS.entries.items() if not model.no_concepts])
def test_with_few_concept_labels_true_corrections_still_help(name, table):
    run = cbmcore.train(model_config(name, table) | {"data.concept_fraction": 0.1}, table)
    figures = cbmcore.evaluate(run)
    assert figures["concept_accuracy", 8] > 0.75
    assert figures["corrected_accuracy", 8] > figures["accuracy", 8]
    assert run.ranking.relevance[0] > 0.6  # A fair bit of the class has ln 2.
