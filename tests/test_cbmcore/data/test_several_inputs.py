"""Cases with several views, a text and features, from the table to the export."""

import base64
import os

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cbmcore
from cbmcore import Predictor, UserError
from cbmcore.data.inputs import samples_of
from cbmcore.training.run import Run

from serving import client_of, labelling
from support import invoke, json_rows

ENCODER = {"backbone.name": "resnet10t", "backbone.pretrained": False, "backbone.image_size": 32}
CONFIG = {"data.name": "table", "model.name": "cbm", "train.epochs": 40, "train.lr": 1e-2, "train.head_lr": 0.05}
CONFIG |= ENCODER | {
    "data.near_copies": False,
    "train.batch_size": 32,
    "model.concept_weight": 1.0,
    "train.weight_decay": 1,
}


def write_cases(folder, rows=240, seed=0):
    """The front is noise. The class follows from the side's colour and from the age, and some cases have no side."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"red": rng.integers(2, size=rows), "old": rng.integers(2, size=rows)})
    folder.mkdir(exist_ok=True)
    for row, is_red in enumerate(frame.red):
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(folder / f"{row} front.png")
        side = rng.integers(100, size=(16, 16, 3)) + np.array([150, 0, 0] if is_red else [0, 0, 150])
        Image.fromarray(side.astype(np.uint8)).save(folder / f"{row} side.png")
    frame["image:front"] = [f"{row} front.png" for row in range(rows)]
    frame["image:Side"] = ["" if row % 20 == 3 and not frame.red[row] else f"{row} side.png" for row in range(rows)]
    frame["feature:age"] = (30 + 30 * frame.old + rng.normal(0, 5, rows)).round(1)
    frame["label"] = [f"kind {kind}" for kind in 2 * frame.red + frame.old]
    frame.to_csv(folder / "cases.csv", index=False)
    return frame


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    write_cases(folder)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return cbmcore.train(CONFIG, folder / "cases.csv")


@pytest.fixture(scope="module")
def exported(run, folder):
    return cbmcore.export(run, folder / "model", onnx=True)


def accuracy(run):
    return cbmcore.evaluate(run, metrics=["accuracy"])["accuracy", 2]


def test_one_variable_is_not_drowned_by_two_views(run, folder, monkeypatch):
    assert run.model.problem.features == 512 + 512 + 1 + 1
    assert accuracy(run) >= 0.95
    monkeypatch.setattr(Run, "_vector_scales", lambda self, mean, std: std.clamp(min=1e-6))
    assert accuracy(cbmcore.train(CONFIG, folder / "cases.csv")) < 0.8


def test_a_description_and_a_key_name_the_same_views(folder):
    frame = pd.read_csv(folder / "cases.csv").rename(columns={"image:front": "front", "image:Side": "side"})
    frame.to_csv(folder / "plain.csv", index=False)
    (folder / "plain.yaml").write_text("table: plain.csv\ntarget: label\nimage: [front, side]\nfeatures: [feature:age]")
    loaded = [cbmcore.load("table", folder / name, near_copies=False) for name in ("cases.csv", "plain.yaml")]
    assert loaded[0].fingerprint == loaded[1].fingerprint
    by_key = cbmcore.load("table", folder / "plain.csv", image="front,side", near_copies=False)
    assert [part.name for part in by_key.inputs.parts] == ["front", "side"]
    assert any("have no 'side'" in note for note in by_key.notes)


def test_the_export_and_its_onnx_answer_as_the_run_does(run, exported):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    model = Predictor(exported)
    seen = run.observe("train")
    samples = samples_of(run.dataset.inputs.take(seen.rows))
    rows = [0, 1, next(row for row, sample in enumerate(samples) if sample["side"] is None)]
    session = onnxruntime.InferenceSession(exported / "model.onnx", providers=["CPUExecutionProvider"])
    for row in rows:
        np.testing.assert_allclose(model.encode(samples[row]).state, seen.state[row], atol=2e-2)
        inputs = {name: array[None] for name, array in model.prepare(samples[row]).items()}
        chances = session.run(None, inputs | {"corrections": np.full((1, 2), np.nan, np.float32)})[1][0]
        np.testing.assert_allclose(chances, list(model.predict(samples[row]).probabilities.values()), atol=1e-3)
    assert "`input_2`, an image “side”" in (exported / "MODEL_CARD.md").read_text()


def test_predict_and_score_read_a_table_and_know_each_view_again(run, exported, folder, tmp_path):
    frame = write_cases(tmp_path, rows=30, seed=1)
    trained_side = next(s["side"] for s in samples_of(run.dataset.inputs.take(run.dataset.rows("train"))) if s["side"])
    frame.loc[0, "image:front"] = str(trained_side)
    frame.to_csv(tmp_path / "cases.csv", index=False)
    assert "1 of 30 rows were in its training" in invoke("score", exported, tmp_path / "cases.csv")
    frame.loc[0, "image:front"] = ""
    frame.to_csv(tmp_path / "cases.csv", index=False)
    rows = json_rows("predict", exported, tmp_path / "cases.csv")
    assert rows[0]["error"] == "'front' is missing, as it never was in training."
    assert np.mean([row["predicted"] == row["label"] for row in rows[1:]]) > 0.85
    with pytest.raises(UserError, match="several inputs, so give it a table"):
        invoke("predict", exported, folder / "0 front.png")


def test_cases_that_share_any_view_stay_in_one_split(tmp_path):
    frame = write_cases(tmp_path, rows=120)
    frame.loc[60:, "image:Side"] = frame["image:front"][:60].to_numpy()
    frame.to_csv(tmp_path / "cases.csv", index=False)
    split = cbmcore.load("table", tmp_path / "cases.csv", near_copies=False).split
    assert len(set(split)) == 3
    assert split[:60].tolist() == split[60:].tolist()


def test_a_row_without_any_input_and_fine_tuning_are_refused(folder):
    frame = pd.read_csv(folder / "cases.csv")
    frame.loc[5, ["image:front", "image:Side", "feature:age"]] = np.nan
    frame.to_csv(folder / "empty.csv", index=False)
    with pytest.raises(UserError, match="Row 7 has no input at all"):
        cbmcore.load("table", folder / "empty.csv")
    with pytest.raises(UserError, match="Several inputs for each case need a frozen encoder"):
        cbmcore.train(CONFIG | {"backbone.frozen": False}, folder / "cases.csv")


def test_a_text_goes_through_its_own_encoder(folder, generated, tmp_path):
    frame = pd.read_csv(folder / "cases.csv").drop(columns=["feature:age", "image:front"])
    reviews = pd.read_csv(generated("reviews") / "reviews.csv").review
    frame["text:remark"] = np.where(frame.old, reviews[0], np.where(frame["image:Side"].isna(), reviews[1], ""))
    frame.to_csv(folder / "texts.csv", index=False)
    keys = {"backbone.for_text": f"hf:{generated('bert')}", "data.conflicts": "keep"}
    run = cbmcore.train(CONFIG | keys, folder / "texts.csv")
    assert accuracy(run) >= 0.95
    model = Predictor(cbmcore.export(run, tmp_path))
    assert str(generated("bert")) not in (tmp_path / "model.json").read_text()
    seen = run.observe("test")
    for row, sample in enumerate(samples_of(run.dataset.inputs.take(seen.rows[:8]))):
        np.testing.assert_allclose(model.encode(sample).state, seen.state[row], atol=2e-2)


def test_the_page_shows_every_input_and_its_labels_train(exported, folder, tmp_path):
    model = Predictor(exported)
    frame = write_cases(tmp_path, rows=64, seed=2)
    frame.drop(columns=["red", "old", "label"]).to_csv(tmp_path / "new.csv", index=False)
    for _ in range(2):  # The second start reads the table back.
        with labelling(model, tmp_path / "new.csv", tmp_path / "labels.csv") as person:
            one = person("one")
            while one.case:
                row = int(one.case["name"].split()[0])
                assert [image["is_present"] for image in one.case["images"]] == [True, bool(frame["image:Side"][row])]
                one.answer("label", frame.label[row])
                one.answer("concept:red", ["no", "yes"][frame.red[row]])
                one.move()
    given, saved = (cbmcore.load("table", tmp_path / name, near_copies=False) for name in ("cases.csv", "labels.csv"))
    assert saved.inputs.fingerprint == given.inputs.fingerprint

    def upload(name):
        return {"name": name, "content": base64.b64encode((tmp_path / name).read_bytes()).decode()}

    sent = {"images": {"front": upload("0 front.png"), "side": upload("0 side.png")}, "cells": {"feature:age": "61"}}
    client = client_of(model)
    reply = client.post("/api/sample", json=sent).json()
    assert reply["state"]["guess"]["label"] == f"kind {2 * frame.red[0] + 1}"
    assert client.get(f"/api/picture/{reply['case']['key']}/1").headers["content-type"] == "image/jpeg"
