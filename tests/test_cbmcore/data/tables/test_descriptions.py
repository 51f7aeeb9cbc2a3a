"""`dataset.yaml`: its format, its mistakes, its draft, the examples, and the datasets that are written in it."""

import gzip
import json
import os
import shutil
import zipfile
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cbmcore
from cbmcore import UserError
from cbmcore.data.loading import load_annotations
from cbmcore.data.sources import cebab, wbcatt
from cbmcore.data.tables.formats import containers, text_table
from cbmcore.data.tables.source import Table
from cbmcore.store.privacy import unmarked

from support import ROOT, SAMPLES, cli, invoke

ROWS = range(24)
MAIN = pd.DataFrame(
    {"id": [f"{i:03}" for i in ROWS], "x": [i / 8 for i in ROWS], "quality": ["good", "poor", "no"] * 8}
)
LABELS = pd.DataFrame({"id": MAIN.id, "kind": ["a", "b"] * 12, "round": [i // 2 % 2 for i in ROWS]})[::-1]
JOINED = "table: main.csv\njoin: [{table: labels.csv, key: id}]\nfeatures: [x]\ntarget: kind\nconcepts: [round]\n"


def read(folder, description, **contents):
    """Every row, before a validation split is cut. Keywords replace or add files."""
    for name, content in ({"main": MAIN, "labels": LABELS} | contents).items():
        text = content if isinstance(content, str) else content.to_csv(index=False)
        (folder / f"{name}.csv").write_text(text)
    (folder / "dataset.yaml").write_text(description)
    return load_annotations(Table(), folder / "dataset.yaml")


def test_a_join_matches_by_key_and_the_fingerprint_covers_its_table(tmp_path):
    data = read(tmp_path, JOINED)
    assert data.labels.tolist() == [0, 1] * 12
    assert data.inputs.values[:, 0].tolist() == MAIN.x.tolist()
    assert data.other_columns == {"id": "join key", "quality": "unused"}
    assert read(tmp_path, JOINED, labels=LABELS[::-1]).fingerprint == data.fingerprint
    assert read(tmp_path, JOINED, labels=LABELS.assign(round=1 - LABELS["round"])).fingerprint != data.fingerprint


def test_a_filter_takes_no_for_text_and_spares_its_rows_the_join(tmp_path):
    data = read(tmp_path, JOINED + "where: {quality: [no, Good]}", labels=LABELS[MAIN.quality[::-1] != "poor"])
    assert len(data) == 16
    assert "`where` dropped 8 rows" in data.notes[0]
    data = read(tmp_path, JOINED.replace("key: id", "key: id, unmatched: drop"), labels=LABELS[4:])
    assert len(data) == 20
    assert "4 rows have no match" in data.notes[0]


LISTS = JOINED + "split: {rows: {train: a.csv, test: b.csv}}\n"
FIRST = "indexes\n" + "\n".join(map(str, range(16)))


def test_split_lists_number_the_rows_as_they_were_published(tmp_path):
    data = read(tmp_path, LISTS + "where: {quality: [good]}", a=FIRST, b="21\n\n18\n")
    assert (8 * data.inputs.values[:, 0]).tolist() == [0, 3, 6, 9, 12, 15, 18, 21]
    assert data.split.tolist() == [0] * 6 + [2] * 2
    assert "6 rows are in no list" in data.cautions[0]


@pytest.mark.parametrize("line", ["{:.18e}", "{},0", "{},checked", '"{}"\tchecked', "{}.0;"])
def test_a_split_list_may_be_saved_in_other_ways(line, tmp_path):
    data = read(tmp_path, LISTS, a=FIRST, b="\n".join(map(line.format, range(16, 24))))
    assert data.split.tolist() == [0] * 16 + [2] * 8
    assert not data.cautions


@pytest.mark.parametrize(
    ("text", "message"),
    [("22\n1.000", "'1.000' is not one row number"), ("20, the test rows\n22\n23", "may be a title or a row number")],
)
def test_an_ambiguous_line_of_a_split_list_is_refused(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, JOINED + "split: {rows: {test: b.csv}}", b=text)


def test_a_spoilt_first_row_number_does_not_pass_for_a_header_unnoticed(tmp_path):
    data = read(tmp_path, JOINED + "split: {rows: {test: b.csv}}", b="indexes\n#REF!\n22\n23")
    assert "2 lines were taken for a title and header: 'indexes', '#REF!' in b.csv" in unmarked(data.cautions[0])


@pytest.mark.parametrize(
    ("description", "contents", "message"),
    [
        (
            JOINED,
            {"labels": pd.concat([LABELS, LABELS[:2]])},
            r"labels.csv would multiply rows: 2 value.*'023' \(2 times",
        ),
        (JOINED, {"labels": LABELS[3:]}, r"labels.csv would lose 3 of 24 rows.*'021'.*unmatched: drop"),
        (
            JOINED.replace("kind", "{column: kind, values: {a: x}}"),
            {},
            r"labels.csv: Row 24.*'b' is not among.*12 rows",
        ),
        (LISTS, {"a": FIRST, "b": "20\n20"}, r"b.csv lists 1 row\(s\) twice.*such as 20"),
        (LISTS, {"a": FIRST, "b": "15\n14"}, r"b.csv lists 2 row\(s\) twice, or that another list has, such as 14"),
        (LISTS, {"a": FIRST, "b": "23\n24"}, r"b.csv lists 1 row\(s\) out of range, such as 24.*0 to 23"),
        (LISTS, {"a": FIRST, "b": "0,20\n1,21"}, r"b.csv, line 1: '0,20' is not one row number"),
        (LISTS.replace("labels.csv", "label.csv"), {}, r"3 file\(s\) are missing .*: label.csv, a.csv, b.csv"),
        (JOINED + "grup: id", {}, "Unknown key 'grup'. Did you mean 'group'"),
        (JOINED.replace("key: id", "kye: id"), {}, "join.0: Unknown key 'kye'. Did you mean 'key'"),
        (
            JOINED.replace("[round]", "{round: {blnk: 0}}"),
            {},
            "concepts.round: Unknown key 'blnk'. Did you mean 'blank'",
        ),
        (JOINED.replace("[round]", "{round: {kind: binery}}"), {}, "concepts.round.kind: .* Did you mean 'binary'"),
        (JOINED.replace("[round]", "[rond, qualty]"), {}, "in concepts: 'rond'.*'round'.*\n.*'qualty'.*'quality'"),
        (JOINED + "where: {quality: [god]}", {}, "value in where.quality: 'god'. Did you mean 'good'"),
        (JOINED + "split: {column: quality, values: {good: trian}}", {}, "split.values.good: .*Did you mean 'train'"),
        (JOINED + "image_folders: photos", {}, "It has features and image_folders"),
        (JOINED + "target: round", {}, "line 6: the key 'target' is given twice"),
        (JOINED + "sheet: !!python/object/apply:os.getcwd []", {}, "line 6: it holds data only"),
        ("table: main.csv", {}, "target: It is missing"),
        ("", {}, "must be a mapping"),
        (JOINED + "group: {column: id, pattern: 'x+'}", {}, "Row 2, column 'id': '000' names no subject"),
    ],
)
def test_a_mistake_is_named_before_any_training(description, contents, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, description, **contents)


def test_other_kinds_of_file_read_alike(tmp_path):
    frame = MAIN.merge(LABELS)[["kind", "round", "x"]]
    rest = "\nfeatures: x\ntarget: kind\n"
    expected = read(tmp_path, "table: t.csv" + rest, t=frame).fingerprint
    frame.to_json(tmp_path / "t.json", orient="records")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    for name in ("t.csv.bz2", "t.csv.zip"):
        frame.to_csv(tmp_path / name, index=False)
    frame.to_csv(tmp_path / "bare.data", index=False, header=False)
    (tmp_path / "spaced.txt").write_text(frame.to_string(index=False, header=False))
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        frame[:9].to_excel(workbook, sheet_name="Pilot", index=False)
        frame.to_excel(workbook, sheet_name="Cases", index=False)
    named = "\ncolumns: [kind, round, x]"
    for table in ("t.json", "t.jsonl", "t.csv.bz2", "t.csv.zip", "t.csv.zip/t.csv", "t.xlsx\nsheet: cases"):
        assert read(tmp_path, f"table: {table}{rest}").fingerprint == expected, table
    for table in ("bare.data", "spaced.txt", "t.csv"):
        assert read(tmp_path, f"table: {table}{named}{rest}").fingerprint == expected, table


def test_words_as_features_are_one_hot(tmp_path):
    data = read(tmp_path, JOINED.replace("[x]", "[quality, x]"))
    np.testing.assert_equal(data.inputs.values[:, :3], pd.get_dummies(MAIN.quality))


def test_the_limits_hold_for_what_is_unpacked_and_joined(tmp_path, monkeypatch):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"label,c\n" + b"0" * 10**6))
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("sheet.xml", bytes(10**6))
    with monkeypatch.context() as patch:
        patch.setattr(containers, "MAX_BYTES", 10**5)
        for name in ("t.csv.gz", "t.xlsx"):
            with pytest.raises(UserError, match=r"over the limit of 0\.0001 GB, unpacked"):
                cbmcore.load("table", tmp_path / name)
    monkeypatch.setattr(text_table, "MAX_COLUMNS", 4)
    with pytest.raises(UserError, match="The joined table has 5 columns"):
        read(tmp_path, JOINED)
    monkeypatch.setattr(text_table, "MAX_ROWS", 30)
    with pytest.raises(UserError, match="All splits together has 48 rows"):
        read(tmp_path, "table: {train: labels.csv, test: labels.csv}\ntarget: kind")


def test_data_concepts_chooses_by_name_or_group(table, tmp_path):
    chosen = cbmcore.load("table", table, concepts=["b", "A::c1"])
    assert [concept.name for concept in chosen.concepts] == ["a::c1", "b::c4", "b::c5", "b::c6", "b::c7"]
    np.testing.assert_equal(chosen.concept_values, cbmcore.load("table", table).concept_values[:, [1, 4, 5, 6, 7]])
    pd.read_csv(table).assign(remark=[f"row {i}" for i in range(600)]).to_csv(tmp_path / "t.csv", index=False)
    assert cbmcore.load("table", tmp_path / "t.csv", concepts="b,a::c1").fingerprint == chosen.fingerprint
    with pytest.raises(UserError, match="Did you mean 'a::c1'"):
        cbmcore.load("table", table, concepts="a::c1x")


def test_describe_shows_each_column_the_splits_by_class_and_all_missing_images(tmp_path):
    read(tmp_path, JOINED.replace("features: [x]", "image: '{id}.png'") + "nuisances: {quality: {unknown: [no]}}")
    for name in MAIN.id[3:]:
        Image.new("L", (4, 4), int(name)).save(tmp_path / f"{name}.png")
    lines = [" ".join(line.split()) for line in invoke("describe", "--data", tmp_path / "dataset.yaml").splitlines()]
    expected = {"round concept binary 0.0% yes in 50.0%", "quality nuisance categorical 33.3% good, poor", "x unused"}
    assert expected | {"id image", "a 7 2 3", f"Missing below {tmp_path}: 000.png, 001.png, 002.png"} <= set(lines)


def test_a_name_that_the_output_cannot_encode_is_printed_as_an_escape(tmp_path):
    read(tmp_path, JOINED, labels=LABELS.assign(kind=["梨", "b"] * 12))
    printed = cli("describe", "--data", tmp_path / "dataset.yaml", env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert r"\u68a8" in printed


@pytest.mark.parametrize(
    "file", sorted(SAMPLES.glob("tables/*/*.*")), ids=lambda file: f"{file.parent.name}/{file.name}"
)
def test_every_draft_can_be_read(file, tmp_path):
    draft = tmp_path / "elsewhere/dataset.yaml"
    assert "Wrote" in invoke("describe", "--data", file, "--write", draft)
    assert all("#" in line for line in draft.read_text().splitlines()[2:] if line != "concepts:")
    assert len(load_annotations(Table(giveaways="keep"), draft)) >= 3


def test_a_drafts_guesses_and_a_users_text_in_it(tmp_path):
    odd = 'a: "b" #c {d}'
    columns = {"Patient ID": [i // 2 for i in ROWS], "file": MAIN.id + ".png", "serial": ROWS, odd: ["x", ""] * 12}
    columns |= {"set": [0, 0, 1, 2] * 6, "grade": [-1, 1, 2, 6] * 6, "Diagnosis": ["u", "v", "u", ""] * 6}
    pd.DataFrame(columns).to_csv(tmp_path / "t.csv", index=False)
    draft = tmp_path / "d.yaml"
    invoke("describe", "custom", "--data", tmp_path / "t.csv", "--write", draft)
    data = load_annotations(Table(), draft)
    assert [(concept.name, concept.kind) for concept in data.concepts] == [(odd, "binary"), ("grade", "continuous")]
    assert data.other_columns == {"Patient ID": "group", "file": "image", "serial": "ignored", "set": "split"}
    assert (len(data), np.isnan(data.concept_values).sum()) == (18, 6)


def example(name, folder, **tables):
    for file, columns in tables.items():
        (folder / file).parent.mkdir(exist_ok=True)
        pd.DataFrame(columns).to_csv(folder / file, index=file.startswith("annotations"))
    return load_annotations(Table(), folder / shutil.copy(ROOT / f"examples/descriptions/{name}.yaml", folder))


def test_the_derm7pt_example(tmp_path):
    meta = {"case_num": range(4), "diagnosis": ["clark nevus", "lentigo", "melanoma (in situ)", "reed or spitz nevus"]}
    meta |= {name: ["absent", "regular", "irregular", "regular"] for name in ("streaks", "dots_and_globules")}
    meta |= {"pigment_network": ["absent", "absent", "atypical", "typical"], "sex": "female", "location": "back"}
    meta |= {"pigmentation": ["diffuse regular", "absent", "localized irregular", "absent"]}
    meta |= {"vascular_structures": ["within regression", "comma", "linear irregular", "wreath"]}
    meta |= {"blue_whitish_veil": ["absent", "absent", "present", "absent"], "derm": [f"A/{i}.jpg" for i in range(4)]}
    meta |= {"regression_structures": ["absent", "absent", "blue areas", "absent"]}
    meta |= {"seven_point_score": [0, 1, 7, 2], "level_of_diagnostic_difficulty": "low", "elevation": "flat"}
    meta |= {"management": "excision", "clinic": [f"B/{i}.jpg" for i in range(4)]}
    meta |= {"case_id": ["", "", "c17", ""], "notes": ["", "", "", "see the other photo"]}
    lists = {
        f"meta/{name}_indexes.csv": {"indexes": rows}
        for name, rows in (("train", [1, 3]), ("valid", [0]), ("test", [2]))
    }
    data = example("derm7pt", tmp_path, **{"meta/meta.csv": meta} | lists)
    assert [data.target.values[label] for label in data.labels] == ["nevus", "melanoma", "nevus"]
    assert data.split.tolist() == [1, 2, 0]
    assert data.concept_values.tolist() == [[0] * 7, [1] * 7, [0] * 7]


def test_the_chexpert_example(tmp_path):
    findings = "Enlarged Cardiomediastinum,Cardiomegaly,Lung Opacity,Lung Lesion,Edema,Consolidation,Pneumonia"
    findings += ",Atelectasis,Pneumothorax,Pleural Effusion,Pleural Other,Fracture,Support Devices"

    def table(split, patients):
        paths = [
            f"CheXpert-v1.0-small/{split}/patient{p:05}/study{i}/view1_frontal.jpg" for i, p in enumerate(patients)
        ]
        columns = {"Path": paths, "Sex": "Male", "Age": 60, "Frontal/Lateral": ["Frontal"] * 3 + ["Lateral"]}
        columns |= {"AP/PA": "AP", "No Finding": [1, None, None if split == "train" else 0, 1]}
        return columns | {name: [None, 1, -1, 0] for name in findings.split(",")}

    tables = {
        f"CheXpert-v1.0-small/{s}.csv": table(s, p) for s, p in (("train", [1, 1, 2, 2]), ("valid", [3, 4, 5, 5]))
    }
    data = example("chexpert", tmp_path, **tables)
    assert (data.groups.tolist(), data.labels.tolist()) == ([0, 0, 1, 2, 3, 4], [1, 0, 0] * 2)
    np.testing.assert_equal(data.concept_values[:3], np.repeat([[0], [1], [np.nan]], 13, 1))
    assert {concept.kind for concept in data.concepts} == {"binary"}
    assert not data.cautions


def test_the_waterbirds_example(tmp_path):
    (tmp_path / "image_class_labels.txt").write_text("1 1\n2 1\n3 9\n")
    metadata = {"img_id": [1, 2, 3], "img_filename": ["a/1.jpg", "a/2.jpg", "b/3.jpg"], "y": [1, 1, 0]}
    metadata |= {"split": [2, 0, 1], "place": [1, 0, 0], "place_filename": "/o/ocean/1.jpg"}
    species = {"species": [9, 1], "webbed": [0, 1]}
    data = example("waterbirds", tmp_path, **{"metadata.csv": metadata, "species_concepts.csv": species})
    assert ([c.name for c in data.concepts], data.concept_values[:, 0].tolist()) == (["webbed"], [1, 1, 0])
    assert (data.split.tolist(), data.nuisances[0].values) == ([2, 0, 1], ("land", "water"))


def test_the_fitzpatrick17k_example(tmp_path):
    atlas = {"md5hash": list("abcd"), "fitzpatrick_scale": [-1, 2, 6, 3], "fitzpatrick_centaur": 1, "label": "x"}
    atlas |= {"nine_partition_label": "y", "three_partition_label": ["benign", "malignant", "non-neoplastic", "benign"]}
    atlas |= {"qc": "", "url": "u", "url_alphanum": "u"}
    skincon = {"ImageID": ["b.jpg", "a.jpg", "c.jpg"], "Papule": [1, 0, 0], "Brown(Hyperpigmentation)": [0, 1, 0]}
    skincon |= {"Do not consider this image": [0, 0, 1]}
    tables = {"fitzpatrick17k.csv": atlas, "annotations_fitzpatrick17k.csv": skincon}
    data = example("fitzpatrick17k_skincon", tmp_path, **tables)
    assert [c.name for c in data.concepts] == ["Papule", "Brown(Hyperpigmentation)"]
    assert [data.target.values[label] for label in data.labels] == ["malignant", "not malignant"]
    assert list(data.inputs.names) == ["images/b.jpg", "images/a.jpg"]
    assert np.isnan(data.nuisance_values[1, 0])


def test_wbcatt_from_its_published_tables(real_data, tmp_path):
    description = (files("cbmcore.data.sources") / "descriptions/wbcatt.yaml").read_text()
    for file in (real_data / "wbcatt").iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "wbcatt.yaml").write_text(description)
    assert len(description.splitlines()) < 15
    for data in (
        cbmcore.load("wbcatt", real_data / "wbcatt"),
        cbmcore.load("table", tmp_path / "wbcatt.yaml", near_copies=False),
    ):
        assert np.bincount(data.split).tolist() == [6169, 1030, 3099 - 6]
        assert not data.cautions
        assert "6 of 3,099 test rows have the same input as a row of an earlier split" in " ".join(data.notes)
        assert (len(data.concepts), len(data.target.values), data.target.values[0]) == (11, 5, "Basophil")


def test_cebab_from_its_published_archive(real_data):
    assert np.bincount(cbmcore.load("cebab", real_data / "cebab").split).tolist() == [9848, 1673 - 7, 1689 - 7]
    data = cbmcore.load("cebab", real_data / "cebab", group="none")
    assert np.bincount(data.split).tolist() == [11_728 - 1880, 1673, 1689]
    assert not data.cautions
    assert {(c.name, c.values) for c in data.concepts} >= {("noise", ("Negative", "Positive", "unknown"))}
    with zipfile.ZipFile(real_data / "cebab/CEBaB-v1.1.zip") as archive:
        published = json.loads(archive.read("CEBaB-v1.1/test.json"))
    rows = data.rows("test")
    assert list(data.inputs.values[rows]) == [review["description"].strip() for review in published]
    missing = [review["food_aspect_majority"] in ("", "no majority") for review in published]
    assert np.isnan(data.concept_values[rows, 0]).tolist() == missing


def test_both_download(server, tmp_path, monkeypatch):
    """From files here, in the place of their makers' servers."""
    monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path / "cache"))
    Image.new("L", (4, 4)).save(tmp_path / "cell.png")
    aspects = dict.fromkeys((f"{name}_aspect_majority" for name in ("food", "ambiance", "service", "noise")), "unknown")
    with (
        zipfile.ZipFile(tmp_path / "file_downloaded", "w") as images,
        zipfile.ZipFile(tmp_path / "c.zip", "w") as texts,
    ):
        images.write(tmp_path / "cell.png", "PBC/cell.png")
        for split, name in (("train", "train_inclusive"), ("val", "dev"), ("test", "test")):
            cells = {"img_name": "cell.png", "label": ["a", "b"], "big": [0, 1], "path": "PBC/cell.png"}
            pd.DataFrame(cells).to_csv(tmp_path / f"pbc_attr_v1_{split}.csv", index=False)
            reviews = [{"original_id": split, "description": "Fine.", "review_majority": n} | aspects for n in "12"]
            texts.writestr(f"CEBaB-v1.1/{name}.json", json.dumps(reviews))
    pd.DataFrame(cells)[:1].to_csv(tmp_path / "pbc_attr_reannotations.csv", index=False)
    monkeypatch.setattr(wbcatt, "TABLES_URL", server.url)
    monkeypatch.setattr(wbcatt, "IMAGES_URL", f"{server.url}/file_downloaded")
    monkeypatch.setattr(cebab, "URL", f"{server.url}/c.zip")
    monkeypatch.setattr(cebab, "MD5", None)
    assert len(cbmcore.load("wbcatt", group="none")) == len(cbmcore.load("cebab", group="none")) == 6
