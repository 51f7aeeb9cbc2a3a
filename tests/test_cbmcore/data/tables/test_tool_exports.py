"""Tables as labelling tools, dataset hubs and spreadsheets write them."""

import io
import json
import shlex

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cbmcore
from cbmcore import UserError

from support import blobs, invoke, json_rows, noise

RNG = np.random.default_rng(0)
SMALL = noise(40, features=2)


def load(folder, frame, description="", **keys):
    (folder / "t.csv").write_text(frame if isinstance(frame, str) else frame.to_csv(index=False))
    (folder / "d.yaml").write_text(f"table: t.csv\n{description}")
    return cbmcore.load("table", folder / ("d.yaml" if description else "t.csv"), **keys)


def png():
    data = io.BytesIO()
    Image.fromarray(RNG.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(data, "PNG")
    return data.getvalue()


@pytest.mark.parametrize(("table", "column"), [("metadata.jsonl", "file_name"), ("_classes.csv", "filename")])
def test_a_table_beside_the_images_of_each_split(table, column, tmp_path):
    for split in ("train", "valid", "test"):
        (tmp_path / split).mkdir()
        frame = noise(12, features=0).assign(**{column: [f"{row}.png" for row in range(12)]})
        for name in frame[column]:
            (tmp_path / split / name).write_bytes(png())
        text = frame.to_csv(index=False) if table.endswith("csv") else frame.to_json(orient="records", lines=True)
        (tmp_path / split / table).write_text(text)
    tables = f"train: train/{table}, val: valid/{table}, test: test/{table}"
    (tmp_path / "d.yaml").write_text(f"table: {{{tables}}}\nimage: {column}\ntarget: label")
    for dataset in (cbmcore.load("table", tmp_path), cbmcore.load("table", tmp_path / "d.yaml")):
        assert np.bincount(dataset.split).tolist() == [12] * 3
        assert dataset.inputs.names[12] == "valid/0.png"


def test_one_hot_class_columns_are_a_target_unless_a_row_has_two(tmp_path):
    frame = SMALL.drop(columns="label").join(pd.get_dummies(SMALL.label, dtype=int))
    dataset = load(tmp_path, frame, "target: [ill, well]")
    assert [dataset.target.values[label] for label in dataset.labels] == SMALL.label.tolist()
    with pytest.raises(UserError, match=r"ticks 2 of the target's columns.*one class a sample"):
        load(tmp_path, frame.assign(ill=1), "target: [ill, well]")
    with pytest.raises(UserError, match=r"lists several classes.*one class a sample"):
        load(tmp_path, SMALL.assign(label=["fluid", "nodule", "fluid|nodule", "nodule|fluid"] * 10))


def test_parquet_with_embedded_images_vectors_and_an_ignored_record(tmp_path):
    images, vectors = [png() for _ in range(40)], RNG.normal(size=(40, 5)).astype(np.float32)
    frame = noise(40, features=0).assign(meta=[{"boxes": [[1, 2]], "raw": b"x"}] * 40)
    frame.assign(image=[{"bytes": data, "path": None} for data in images]).to_parquet(tmp_path / "i.parquet")
    dataset = cbmcore.load("table", tmp_path / "i.parquet", ignore="meta")
    assert [path.read_bytes() for path in dataset.inputs.paths()] == images
    frame.assign(**{"feature:v": list(vectors)}).to_parquet(tmp_path / "v.parquet")
    assert np.array_equal(cbmcore.load("table", tmp_path / "v.parquet", ignore="meta").inputs.values, vectors)
    with pytest.raises(UserError, match=r"data\.ignore=meta"):
        cbmcore.load("table", tmp_path / "v.parquet")


@pytest.mark.parametrize("concepts", ["", "concepts: {signs: {separator: ','}}"])
@pytest.mark.parametrize(
    "written", [json.dumps, lambda bits: str(np.array(bits)), lambda bits: json.dumps(dict(enumerate(bits)))]
)
def test_a_vector_in_a_cell_is_never_cut_at_its_commas(written, concepts, tmp_path):
    bits = RNG.integers(2, size=(40, 8))
    frame = SMALL.drop(columns=["red", "raw"]).assign(signs=[written(row) for row in bits.tolist()])
    assert np.array_equal(load(tmp_path, frame, f"target: label\n{concepts}").concept_values, bits)
    frame.loc[5, "signs"] = "[1, 0"
    with pytest.raises(UserError, match=r"Row 7, column 'signs'"):
        load(tmp_path, frame)


def test_findings_are_concepts_also_when_the_target_comes_from_their_column(tmp_path):
    findings = pd.Series(["No Finding", "Fluid", "Nodule", "Fluid|Nodule"] * 10)
    target = "target: {column: findings, values: {No Finding: normal}, other: abnormal}"
    frame = SMALL.filter(like="feature").assign(findings=findings)
    dataset = load(tmp_path, frame, f"{target}\nconcepts: {{sign: {{column: findings, separator: '|'}}}}")
    assert [concept.name for concept in dataset.concepts] == ["sign::Fluid", "sign::Nodule"]
    assert np.array_equal(dataset.concept_values, findings.str.get_dummies()[["Fluid", "Nodule"]])


@pytest.mark.parametrize("closed_later", [False, True])
def test_an_unclosed_quote_is_refused_with_its_row(closed_later, tmp_path):
    lines = [f"{'ab'[row % 2]},{row % 3 % 2},text {row}" for row in range(100)]
    lines[40] = 'a,0,"a 5 inch nail'
    lines[70] = 'a,0,a 5" nail' if closed_later else lines[70]
    with pytest.raises(UserError, match=r"row 42: the quote before 'a 5 inch nail'"):
        load(tmp_path, "\n".join(["label,red,review", *lines]), text="review")


def test_a_quoted_cell_after_a_space_loses_its_quotes(tmp_path):
    lines = [f'{"ab"[row % 2]}, "{["yes", "no"][row % 3 % 2]}", {row / 7}' for row in range(40)]
    assert load(tmp_path, "\n".join(["label, red, feature:x", *lines])).concepts[0].kind == "binary"


def test_a_last_row_of_totals_is_refused_unless_it_is_skipped_or_is_a_class(tmp_path):
    text = SMALL.to_csv(index=False) + "Total,,,1.5,2.5\n"
    with pytest.raises(UserError, match=r"Row 42 may hold totals.*`skip_rows: \[last\]`"):
        load(tmp_path, text)
    assert len(load(tmp_path, text, "target: label\nskip_rows: last")) == len(SMALL)
    named = SMALL.assign(label=["partial", "total"] * (len(SMALL) // 2))
    assert len(load(tmp_path, named.to_csv(index=False), "target: label")) == len(SMALL)


def test_a_row_of_units_does_not_shift_the_rows_that_a_split_lists(tmp_path):
    header, *rows = SMALL.to_csv(index=False).splitlines()
    (tmp_path / "test.txt").write_text("0\n1\n2\n39\n")
    text, description = "\n".join([header, ",,,mm,kg", *rows]), "target: label\nsplit: {rows: {test: test.txt}}"
    with pytest.raises(UserError, match="Row 2 may hold units"):
        load(tmp_path, text, description)
    dataset = load(tmp_path, text, f"{description}\nskip_rows: [first]")
    assert dataset.rows("test").tolist() == [0, 1, 2, 39]
    assert dataset.inputs.values[0, 0] == np.float32(SMALL["feature:0"][0])


def test_an_empty_feature_gets_the_training_mean_and_an_indicator(tmp_path):
    frame = noise(400, features=2)
    frame.loc[frame.label == "ill", "feature:0"] = None
    assert "filled with the training mean" in load(tmp_path, frame).notes[0]
    run = cbmcore.train({"data.name": "table", "model.name": "cbm", "train.lr": 0.05}, tmp_path / "t.csv")
    assert run.network.vector_mean[0].item() == pytest.approx(
        frame["feature:0"][run.dataset.rows("train")].mean(), abs=1e-5
    )
    model = cbmcore.Predictor(cbmcore.export(run, tmp_path / "model"))
    assert [model.predict([first, 0]).label for first in (np.nan, 0)] == ["ill", "well"]
    with pytest.raises(UserError, match="'feature:1' is empty, as it never was in training"):
        model.predict([0, np.nan])


def test_one_class_is_refused_and_a_ticked_target_has_two(tmp_path):
    SMALL.assign(label="benign").to_csv(tmp_path / "one.csv", index=False)
    with pytest.raises(UserError, match="At least two classes"):
        invoke("describe", "--data", tmp_path / "one.csv")
    SMALL.drop(columns="label").assign(malignant=["X", ""] * 20).to_csv(tmp_path / "t.csv", index=False)
    invoke("describe", "--data", tmp_path / "t.csv", "--write", tmp_path / "d.yaml")
    assert np.bincount(cbmcore.load("table", tmp_path / "d.yaml").labels).tolist() == [20, 20]


@pytest.mark.parametrize("order", [["Image", "Mask"], ["Mask", "Image"]])
def test_a_draft_takes_the_image_and_names_the_mask(order, tmp_path):
    files = {"Image": [f"s{row}.png" for row in range(40)], "Mask": [f"s{row}_mask.png" for row in range(40)]}
    noise(40, features=0).assign(**{name: files[name] for name in order}).to_csv(tmp_path / "t.csv", index=False)
    draft = invoke("describe", "--data", tmp_path / "t.csv", "--write", tmp_path / "d.yaml")
    assert 'image: "{Image}"' in draft
    assert "- Mask  # it may name files" in draft


@pytest.fixture(scope="module")
def model(tmp_path_factory, table):
    run = cbmcore.train({"data.name": "table", "model.name": "cbm", "train.epochs": 2}, table)
    return cbmcore.export(run, tmp_path_factory.mktemp("export") / "model")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_the_advice_on_an_encoding_works_in_the_command_that_gave_it(encoding, model, tmp_path):
    file = tmp_path / "t.txt"
    blobs(40).assign(**{"a::c0": ["doré", "bleuâtre"] * 20}).to_csv(file, sep="\t", index=False, encoding=encoding)
    for command in (["describe", "--data", file], ["predict", model, file, "--json"]):
        with pytest.raises(UserError, match=encoding) as refusal:
            invoke(*command)
        advice = shlex.split(str(refusal.value).rpartition(" with ")[2].rstrip("."))
        assert "class 7" in invoke(*command, *advice)


def test_json_has_the_true_label_beside_the_prediction(model, table):
    rows = json_rows("predict", model, table)
    assert [row["label"] for row in rows] == blobs().label.tolist() != [row["predicted"] for row in rows]


def test_a_text_model_reads_a_text_file_line_by_line(generated, tmp_path):
    config = {"data.name": "table", "data.text": "review", "model.name": "cbm", "train.epochs": 1}
    run = cbmcore.train(config | {"backbone.name": str(generated("bert"))}, generated("reviews") / "reviews.csv")
    (tmp_path / "new.txt").write_text("good food, slow\n\nbad\n")
    said = json_rows("predict", cbmcore.export(run, tmp_path / "model"), tmp_path / "new.txt")
    assert [row["text"] for row in said] == ["good food, slow", "bad"]


def test_an_export_reads_numbers_with_the_decimal_mark_of_its_training(tmp_path):
    sizes = RNG.integers(1000, 9999, 200)
    frame = noise(200, features=0).assign(label=np.where(sizes > 5500, "large", "small"))
    load(tmp_path, frame.assign(**{"feature:x": [f"{size / 1000:.3f}" for size in sizes]}))
    config = {"data.name": "table", "data.decimal": "comma", "model.name": "cbm", "train.lr": 0.1}
    model = cbmcore.export(cbmcore.train(config, tmp_path / "t.csv"), tmp_path / "model")
    invoke("predict", model, tmp_path / "t.csv", "--out", tmp_path / "said.csv")
    assert (pd.read_csv(tmp_path / "said.csv").predicted == frame.label).mean() > 0.9


def test_what_would_not_fit_in_memory_is_refused_at_once(tmp_path):
    wide = pd.DataFrame({f"c{j}": [f"v{(row * (j + 1) + j) % 199}" for row in range(400)] for j in range(100)})
    with pytest.raises(UserError, match=r"19,900 values in all, and the limit is 5,000"):
        load(
            tmp_path,
            noise(400, features=2).drop(columns=["red", "raw"]).join(wide.add_prefix("concept:")),
            group="none",
        )
    load(tmp_path, noise(80_000, features=2).assign(label=[f"k{row % 20_000}" for row in range(80_000)]))
    with pytest.raises(UserError, match=r"20,000 classes.*limit for training.*data.max_classes"):
        cbmcore.train({"data.name": "table", "model.name": "cbm"}, tmp_path / "t.csv")
