"""`score`, `predict` and `serve` read new data as the training table was read, and what we write reads back."""

import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cbmcore
from cbmcore import Predictor, UserError
from cbmcore.data.tables.formats.parsers import read_table
from cbmcore.data.tables.formats.text_table import Layout
from cbmcore.exporting.cases import read_cases
from cbmcore.exporting.outside_data import observe_outside_data
from cbmcore.store.spreadsheets import defused

from serving import labelling
from support import invoke, json_rows, noise

DESCRIPTION = """
table: train.csv
target: {column: grade, values: {a star: A*, a plus: A+, fail: F}}
features: {size: {unknown: [-999]}, band: , depth: }
concepts:
  redness: {unknown: [9], kind: continuous}
  edge: {values: {smooth: 0, jagged: 1}}
  stain: {kind: categorical}
"""


def cases(rows, seed):
    rng = np.random.default_rng(seed)
    grade = rng.integers(3, size=rows)
    columns = {"grade": np.array(["a star", "a plus", "fail"])[grade], "band": rng.choice(["<=5", ">5", "x=y"], rows)}
    columns["size"] = np.where(np.arange(rows) % 7 == 6, -999, rng.normal(grade, 0.5).round(4))
    columns["depth"] = rng.normal(size=rows).round(4)
    columns["redness"] = np.where(np.arange(rows) % 4 == 3, 9, grade + rng.integers(2, size=rows))
    return pd.DataFrame(columns).assign(
        edge=rng.choice(["smooth", "jagged"], rows), stain=rng.choice(["-", "+", "++"], rows)
    )


def exported(folder, path, **keys):
    run = cbmcore.train({"data.name": "table", "model.name": "cbm", "train.epochs": 2} | keys, folder / path)
    return cbmcore.export(run, folder / "model")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    cases(300, 0).to_csv(folder / "train.csv", index=False)
    (folder / "d.yaml").write_text(DESCRIPTION)
    return exported(folder, "d.yaml")


def test_score_and_predict_read_a_bare_table_as_its_description_would(folder, tmp_path):
    cases(100, 1).to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "d.yaml").write_text(DESCRIPTION)
    described, model = cbmcore.load("table", tmp_path / "d.yaml"), Predictor(folder)
    assert described.concepts[2].values == ("+", "++", "-")
    assert described.target.values == ("A*", "A+", "F")
    scored = observe_outside_data(model, tmp_path / "train.csv", {})[0].dataset
    order = [[concept.name for concept in described.concepts].index(name) for name in model.concept_names]
    np.testing.assert_equal(scored.concept_values, described.concept_values[:, order])
    np.testing.assert_equal(scored.labels, described.labels)
    np.testing.assert_equal(scored.inputs.values, described.inputs.values)
    np.testing.assert_equal(np.stack(read_cases(tmp_path / "train.csv", model).samples), described.inputs.values)


def test_a_word_or_a_class_that_the_model_lacks_is_never_read_as_another(folder, tmp_path):
    cases(50, 1).replace({">5": ">6"}).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(UserError, match="'>6' is none of the model's words: <=5, >5, x=y"):
        invoke("score", folder, tmp_path / "t.csv")
    cases(50, 1).replace({"fail": "AB"}).to_csv(tmp_path / "t.csv", index=False)
    assert re.search(r"\d+ rows were dropped whose 'grade' is 'AB'", invoke("score", folder, tmp_path / "t.csv"))
    with pytest.raises(UserError, match=r"data\.max_classes is for training"):
        invoke("score", folder, tmp_path / "t.csv", "--set", "data.max_classes=2")


def test_corrections_are_read_through_the_description(folder, tmp_path):
    frame = cases(4, 1).assign(
        **{"correct:redness": ["9", "1,5", "", "2"], "correct:edge": ["jagged", "", "no", "wavy"]}
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    read = read_cases(tmp_path / "t.csv", Predictor(folder))
    assert read.corrections == {"redness": ["", "1.5", "", "2.0"], "edge": ["1", "", "0", "wavy"]}
    assert ["error" in row for row in json_rows("predict", folder, tmp_path / "t.csv")] == [False] * 3 + [True]


@pytest.mark.parametrize(("place", "cells"), [(0, {"size": "mm", "depth": "", "band": ""}), (4, {"id": "Sum"})])
def test_predict_gives_a_row_for_every_row(place, cells, folder, tmp_path):
    frame = cases(5, 1)[["size", "depth", "band"]].astype(str)
    frame.insert(0, "id", list("abcde"))
    frame.loc[place, list(cells)] = list(cells.values())
    frame.to_csv(tmp_path / "t.csv", index=False)
    rows = json_rows("predict", folder, tmp_path / "t.csv")
    assert [(row["row"], "error" in row) for row in rows] == [(row + 1, row == place) for row in range(5)]


def test_the_pages_table_trains_without_a_flag(folder, tmp_path):
    cases(60, 2)[["size", "band", "depth"]].to_csv(tmp_path / "t.csv", index=False)
    with labelling(Predictor(folder), tmp_path / "t.csv", tmp_path / "labels.csv") as person:
        one = person("one")
        for place in range(60):
            one.answer("label", ["A*", "F"][place % 2])
            one.answer("concept:stain", "-+"[place // 2 % 2])
            one.answer("concept:redness", str(place / 7 - 2))
            one.move()
    dataset = cbmcore.load("table", tmp_path / "labels.csv")
    assert dataset.target.values == ("A*", "F")
    assert not np.isnan(dataset.concept_values).any()
    totals = dict(zip((concept.name for concept in dataset.concepts), dataset.concept_values.sum(0), strict=True))
    assert totals == pytest.approx({"stain": 30, "redness": sum(place / 7 - 2 for place in range(60))}, abs=1e-3)
    assert len(json_rows("predict", folder, tmp_path / "labels.csv")) == 60


def test_the_page_reads_a_tables_own_labels_by_the_training_description(folder, tmp_path):
    given = cases(60, 2)
    given.to_csv(tmp_path / "t.csv", index=False)
    with labelling(Predictor(folder), tmp_path / "t.csv", tmp_path / "labels.csv"):
        pass
    saved = pd.read_csv(tmp_path / "labels.csv")
    assert saved.label.tolist() == given.grade.map({"a star": "A*", "a plus": "A+", "fail": "F"}).tolist()
    assert saved["concept:edge"].tolist() == given.edge.map({"smooth": "no", "jagged": "yes"}).tolist()
    assert saved["concept:redness"].isna().tolist() == (given.redness == 9).tolist()


@pytest.mark.parametrize("text", ["-1", "+", "-", "+3.5e-2", "=1+1", "'=1+1", "-2+3", "@a", "'tis", "++", "<=5"])
def test_a_cell_that_we_write_reads_back_the_same_and_is_no_formula(text, tmp_path):
    pd.DataFrame({"a": [defused(text)], "b": 1}).to_csv(tmp_path / "t.csv", index=False)
    assert read_table(tmp_path / "t.csv", Layout()).columns["a"].to_pylist() == [text]
    assert (defused(text) == text) == (text in ("-1", "+", "-", "+3.5e-2", "'tis", "<=5"))


def test_numbers_stay_numbers(tmp_path):
    frame = noise(200, features=3)
    frame.assign(label=np.where(frame.label == "ill", -1, 1)).to_csv(tmp_path / "t.csv", index=False)
    model = exported(tmp_path, "t.csv")
    new = frame[:20].filter(like="feature:").assign(age=range(20), code="007", dose=0.5)
    new.assign(day=pd.Timestamp("2020-01-02"), ward="12").to_parquet(tmp_path / "new.parquet")
    new.to_csv(tmp_path / "new.csv", index=False)
    invoke("predict", model, tmp_path / "new.csv", "--out", tmp_path / "said.csv")
    assert "'" not in (tmp_path / "said.csv").read_text()
    for suffix in ("csv", "parquet"):
        invoke("predict", model, tmp_path / f"new.{suffix}", "--out", tmp_path / f"{suffix}.parquet")
        said = pd.read_parquet(tmp_path / f"{suffix}.parquet")
        assert set(said.predicted.dropna()) <= {-1, 1}
        assert said.predicted.notna().any()
        pd.testing.assert_frame_equal(said[["age", "code", "dose"]], new[["age", "code", "dose"]])
    assert (said.day[0], said.ward[0]) == (pd.Timestamp("2020-01-02"), "12")


def test_long_texts_are_counted_and_a_file_name_is_no_text(generated, tmp_path):
    keys = {"data.text": "review", "backbone.name": str(generated("bert"))}
    model = exported(tmp_path, generated("reviews") / "reviews.csv", **keys)
    pd.DataFrame({"review": ["good food " * 400, "bad", "อาหารดี"]}).to_csv(tmp_path / "new.csv", index=False)
    assert "1 of 3 texts are too long" in invoke("predict", model, tmp_path / "new.csv", "--out", tmp_path / "said.csv")
    said = pd.read_csv(tmp_path / "said.csv")
    assert said.is_cut[:2].tolist() == [True, False]
    assert "letters that the model's encoder doesn't know" in said.error[2]
    for name in ("new.cvs", "my reviews.xls", "data/reviews"):
        with pytest.raises(UserError, match="looks like a file's name"):
            invoke("predict", model, name)
    assert re.search(r"good food\.: ", invoke("predict", model, "good food."))


def test_a_model_of_boxes_crops_new_images_too(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(30, 8, 16, 3), dtype=np.uint8)
    for photo, values in enumerate(pixels):
        Image.fromarray(values).save(tmp_path / f"{photo}.png")
    frame = noise(60, features=0).assign(file=np.arange(60) // 2, x=[0, 8] * 30, y=0, x2=[8, 16] * 30, y2=8)
    frame.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "d.yaml").write_text("table: t.csv\ntarget: label\nimage: '{file}.png'\nbox: [x, y, x2, y2]")
    model = Predictor(exported(tmp_path, "d.yaml", **{"backbone.name": "small_cnn", "backbone.image_size": 8}))
    Image.fromarray(pixels[0, :, 8:]).save(tmp_path / "right.png")
    sample = read_cases(tmp_path / "t.csv", model).samples[1]
    np.testing.assert_equal(model.prepare(sample), model.prepare(tmp_path / "right.png"))
