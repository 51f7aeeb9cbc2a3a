"""Where a concept is seen, on images in which we know where it is."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import analysis
import cbmcore
from analysis.report import command as report
from cbmcore import Predictor, UserError
from cbmcore.built_in import MODELS
from cbmcore.evaluation import concept_maps
from cbmcore.exporting.maps import ConceptMap

from serving import client_of, labelling
from support import invoke, model_config, sweep_here

CONFIG = {"data.name": "table", "model.name": "cbm", "backbone.name": "small_cnn", "backbone.image_size": 32}
CONFIG |= {"train.epochs": 12, "train.batch_size": 32, "train.lr": 3e-3, "model.concept_weight": 1.0}
CONFIG |= {"data.near_copies": False}
CORNERS = {"left": (4, 4), "right": (20, 22)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two concepts are squares in their own corners. The third is the whole image's brightness, and has no place."""
    folder = tmp_path_factory.mktemp("squares")
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(2, size=(400, 3)), columns=[*CORNERS, "bright"])
    for row, case in frame.iterrows():
        pixels = rng.normal(60 + 70 * case.bright, 8, (32, 32, 3))
        for channel, (name, (top, left)) in enumerate(CORNERS.items()):
            pixels[top : top + 6, left : left + 6, channel] += 110 * case[name]
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{row}.png")
    frame["label"] = [f"kind {kind}" for kind in frame.left + 2 * frame.right + 4 * frame.bright]
    frame.assign(image=[f"{row}.png" for row in frame.index]).to_csv(folder / "squares.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return Predictor(cbmcore.export(cbmcore.train(CONFIG, folder / "squares.csv"), folder / "model"))


@pytest.fixture(scope="module")
def with_both(folder):
    frame = pd.read_csv(folder / "squares.csv")
    return [folder / name for name in frame.query("left == 1 and right == 1").image[:10]]


def test_a_map_peaks_on_its_own_square_and_a_concept_without_a_place_gets_none(model, with_both):
    without_a_place = 0
    for file in with_both:
        *squares, bright = model.maps(file, ["LEFT", "right", "bright"])
        for found in squares:
            peak = np.unravel_index(found.heat.argmax(), found.heat.shape)
            assert all(0 <= place - start < 6 for place, start in zip(peak, CORNERS[found.concept], strict=True))
        without_a_place += bright.heat is None
    assert without_a_place >= 8


def test_with_the_head_at_random_the_maps_change(model, with_both, monkeypatch):
    monkeypatch.setattr("cbmcore.exporting.maps.LEAST_RATIO", -np.inf)
    shuffled = copy.deepcopy(model)
    torch.manual_seed(0)
    shuffled.deployed.network.model.encoder[-1].reset_parameters()

    def heats(predictor):
        return np.array([[found.heat.ravel() for found in predictor.maps(file, CORNERS)] for file in with_both])

    assert np.corrcoef(heats(model).ravel(), heats(shuffled).ravel())[0, 1] < 0.7


@pytest.mark.parametrize("name", [name for name, kind in MODELS.entries.items() if not kind.no_concepts])
def test_every_model_with_concepts_can_be_mapped(name, table):
    run = cbmcore.train(model_config(name, table) | {"train.epochs": 1}, table)
    pixels = torch.randint(256, (8, 8, 3), generator=torch.Generator().manual_seed(0))

    def encode(images):
        return run.model.encode(images[:, :2, :2].flatten(1) / 64 - 2)

    found = concept_maps.map_concepts(run.model.eval(), encode, pixels, [0, 1])
    assert found.ratio.isfinite().all()
    assert found.top_effect.abs().max() > 0
    assert found.heat[:, 4:, 4:].max() < 1e-3  # The model reads only one corner.


def test_the_blur_is_a_gaussian_filter():
    from scipy.ndimage import gaussian_filter

    planes = torch.rand(1, 1, 64, 48, generator=torch.Generator().manual_seed(0))
    expected = gaussian_filter(planes[0, 0].numpy(), 2)
    np.testing.assert_allclose(concept_maps._blurred(planes, 2 / 64)[0, 0][9:-9, 9:-9], expected[9:-9, 9:-9], atol=1e-3)


def test_explain_saves_the_maps_that_pass_in_place_of_earlier_ones(model, folder, with_both, tmp_path):
    printed = invoke("predict", folder / "model", with_both[0], "--explain", "--maps", tmp_path / "maps")
    assert "Where it sees bright: no clear place" in printed
    assert sorted(file.stem.split("-")[2] for file in (tmp_path / "maps").iterdir()) == ["left", "right"]
    flags = ["--explain", "--json", "--maps", tmp_path / "maps", "--correct", "left=yes"]
    rows = json.loads(invoke("predict", folder / "model", with_both[1], *flags))["maps"]
    assert [str(file) for file in (tmp_path / "maps").iterdir()] == [row["file"] for row in rows if row["file"]]


def test_the_page_shows_a_map_but_not_before_a_blind_answer(model, folder, with_both, tmp_path):
    pd.DataFrame({"image": with_both[:1]}).to_csv(tmp_path / "new.csv", index=False)
    with labelling(model, tmp_path / "new.csv", tmp_path / "labels.csv", is_blind=True) as person:
        one = person("one")
        asked = {"sample": one.case["key"], "rater": "one", "column": "concept:left"}
        assert one.client.post("/api/map", json=asked).status_code == 400
        one.answer("concept:left", "yes")
        assert len(one.client.post("/api/map", json=asked).json()["pictures"]) == 1
    assert client_of(model).get("/api/setup").json()["has_maps"]


def test_a_model_without_images_has_no_maps(table, tmp_path):
    run = cbmcore.train(model_config("cbm", table) | {"train.epochs": 1}, table)
    with pytest.raises(UserError, match="no maps: it reads no images"):
        Predictor(cbmcore.export(run, tmp_path)).maps(run.dataset.inputs.values[0])
    with pytest.raises(UserError, match="no clear place"):
        ConceptMap("red", "", 1.0, None, np.zeros((4, 4, 3))).png()


def test_deletion_is_a_metric_by_concept_and_the_report_maps_its_mistakes(folder, tmp_path):
    frame = pd.read_csv(folder / "squares.csv")
    frame.loc[::9, ["left", "label"]] = [0, "kind 0"]  # Wrong labels, so that the model has mistakes to show.
    frame.to_csv(folder / "noisy.csv", index=False)
    pinned = {key: value for key, value in CONFIG.items() if key != "model.name"} | {"eval.metrics": "deletion"}
    sweep_here("custom", tmp_path, data=folder / "noisy.csv", arms=("cbm",), pinned=pinned | {"model.dropout": 0})
    scores = analysis.tables(analysis.load(tmp_path))["custom/by_concept"].set_index("Concept").Deletion
    assert min(scores["left"], scores["right"]) > 3 > scores["bright"]
    assert report.main([str(tmp_path), "--samples"]) == 0
    assert "The second picture shows where it sees left." in (tmp_path / "report/index.html").read_text()
