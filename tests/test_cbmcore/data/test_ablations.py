import numpy as np
import pytest
import torch

import cbmcore
from cbmcore import UserError
from cbmcore.data.images.pixels import Noise

from support import blobs


@pytest.mark.parametrize("seed", range(3))
def test_shares_of_train_are_nested_and_stratified_and_leave_the_rest_alone(seed, table):
    whole = cbmcore.load("table", table, split_seed=seed)
    counts, earlier = np.bincount(whole.labels[whole.rows("train")]), set()
    for fraction in (0.001, 0.1, 0.5, 1):
        part = cbmcore.load("table", table, split_seed=seed, train_fraction=fraction)
        assert earlier < (earlier := set(part.rows("train"))) <= set(whole.rows("train"))
        assert np.abs(np.bincount(part.labels[part.rows("train")]) - np.maximum(counts * fraction, 1)).max() <= 0.5
        assert all(np.array_equal(part.rows(split), whole.rows(split)) for split in ("val", "test"))
        assert part.test_set == whole.test_set
        assert (part.fingerprint == whole.fingerprint) == (fraction == 1)


def test_a_share_keeps_a_subject_whole(tmp_path):
    blobs().assign(patient=np.arange(600) % 120).to_csv(tmp_path / "t.csv", index=False)
    part = cbmcore.load("table", tmp_path / "t.csv", group="patient", train_fraction=0.3)
    assert set(np.unique(part.groups[part.rows("train")], return_counts=True)[1]) == {5}


def test_concept_noise_spoils_that_share_of_known_training_labels(tmp_path):
    frame = blobs(4000).assign(shape=["round", "flat", "long", None] * 1000)
    frame.to_csv(tmp_path / "t.csv", index=False)
    clean, little, much = (cbmcore.load("table", tmp_path / "t.csv", concept_noise=p) for p in (0, 0.1, 0.4))
    known, train = ~np.isnan(clean.concept_values), clean.rows("train")
    wrong = [(noisy.concept_values != clean.concept_values) & known for noisy in (little, much)]
    for chance, cells in zip((0.1, 0.4), wrong, strict=True):
        np.testing.assert_allclose(cells[train].sum(0) / known[train].sum(0), chance, atol=0.04)
        assert cells.sum() == cells[train].sum()
    assert (wrong[0] <= wrong[1]).all()
    assert np.array_equal(np.isnan(much.concept_values), ~known)
    assert np.array_equal(much.labels, clean.labels)
    assert set(much.concept_values[:, -1][known[:, -1]]) == {0, 1, 2}


def test_salt_and_pepper_covers_its_share_however_the_images_are_chunked():
    images = np.full((6, 50, 50, 3), 100, np.uint8)
    (noisy,) = Noise(0.3).on([images], range(6))
    assert np.array_equal(noisy, np.concatenate(list(Noise(0.3).on([images[:1], images[1:]], range(6)))))
    assert [(noisy == value).mean() for value in (0, 100, 255)] == pytest.approx([0.15, 0.7, 0.15], abs=0.01)
    assert noisy.dtype == np.uint8
    assert not np.array_equal(noisy[0], noisy[1])


@pytest.mark.parametrize("frozen", [True, False])
def test_test_noise_reaches_only_test_images(frozen, generated, table):
    config = {"data.name": "cub", "model.name": "cbm", "train.epochs": 1, "backbone.name": "resnet10t"}
    config |= {"backbone.pretrained": False, "backbone.image_size": 32, "backbone.frozen": frozen}
    clean, noisy = (cbmcore.train(config | {"data.test_noise": share}, generated("cub")) for share in (0, 0.5))
    same = [torch.equal(clean.observe(split).state, noisy.observe(split).state) for split in ("train", "val", "test")]
    assert same == [True, True, False]
    with pytest.raises(UserError, match="spoils images, and this data holds features"):
        cbmcore.load("table", table, test_noise=0.1)
