"""Whatever happens to the files around it, the table of labels loses nothing."""

import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pandas as pd
import pytest

import cbmcore
from cbmcore import Predictor, UserError
from sweeps.serve.journal import Journal

from serving import labelling
from support import SAMPLES, blobs, wait_for

CONCEPT = "concept:a::c1"


def read(labels):
    return pd.read_csv(labels, dtype=str, keep_default_na=False)


def label(model, data, labels, count=0, **options):
    """Start the page, label some samples, and stop it."""
    with labelling(model, data, labels, **options) as person:
        one = person("one")
        for number in range(count):
            one.answer("label", f"class {number}")
            one.answer(CONCEPT, "yes")
            one.move()
    return read(labels)


@pytest.fixture
def files(rows_model, tmp_path):
    blobs()[:12].filter(like="feature:").to_csv(tmp_path / "new.csv", index=False)
    return rows_model, tmp_path / "new.csv", tmp_path / "labels.csv"


@pytest.fixture
def images(photos, tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(6):
        shutil.copy(photos / f"images/photo {number}.jpg", tmp_path / "images")
    return Predictor(photos / "model"), tmp_path / "images", tmp_path / "labels.csv"


def test_each_answer_has_its_sample_rater_and_time(files):
    label(*files, count=2)
    with closing(sqlite3.connect(files[2].with_suffix(".answers.sqlite"))) as database:
        answers = pd.read_sql("SELECT * FROM answers", database)
    assert answers[["rater", "question", "value"]].to_numpy().tolist()[:2] == [
        ["one", "label", "class 0"],
        ["one", CONCEPT, "yes"],
    ]
    assert answers["sample"].nunique() == 2
    assert (datetime.now(UTC) - pd.to_datetime(answers.time)).dt.total_seconds().between(0, 300).all()


def test_a_tables_own_labels_are_shown_and_stay_and_a_person_wins_the_tie(rows_model, tmp_path):
    given = blobs()[:96]
    given.to_csv(tmp_path / "new.csv", index=False)
    with labelling(rows_model, tmp_path / "new.csv", tmp_path / "labels.csv") as person:
        one = person("Яна")
        row = given.loc[one.row]
        assert one.reply["state"]["answers"] == {}
        assert one.reply["state"]["own"]["label"] == [["(table)", row.label]]
        one.answer(CONCEPT, ["yes", "no"][row["a::c1"]])
        one.answer("concept:a::c2", "")
        assert one.answer("label", None)["progress"]["labelled"] == 1
    saved = cbmcore.load("table", tmp_path / "labels.csv")
    expected = given[[concept.name for concept in saved.concepts]].copy()
    expected.loc[one.row, "a::c1"] = 1 - row["a::c1"]
    assert saved.concept_values.tolist() == expected.to_numpy().tolist()
    assert read(tmp_path / "labels.csv").rater.value_counts().to_dict() == {"(table)": 96, "Яна": 1}


def test_a_table_without_its_journal_is_taken_in_whole(files):
    before = label(*files, count=4)
    files[2].with_suffix(".answers.sqlite").unlink()
    with labelling(*files) as person:
        assert person("one").reply["progress"]["mine"] == 4
    assert read(files[2]).equals(before)
    files[2].unlink()
    assert label(*files).equals(before)


@pytest.mark.parametrize("saving", [{}, {"sep": ";", "encoding": "utf-8-sig", "lineterminator": "\r\n"}])
def test_cells_mended_by_hand_are_kept(files, saving):
    table = label(*files, count=4).assign(remark=["", "", "blurred", ""])
    table.loc[0, "label"] = "class 7"
    table.loc[1, CONCEPT] = ""
    table.loc[3, CONCEPT] = "no"
    table.replace({"no": "FALSE", "yes": "YES"})[::-1].to_csv(files[2], index=False, **saving)
    assert label(*files)[table.columns].equals(table)
    files[2].unlink()
    assert label(*files)[table.columns].equals(table)


def test_an_old_copy_that_is_saved_while_people_label_loses_nothing(files):
    with labelling(*files) as person:
        one = person("one")
        one.answer("label", "class 0")
        wait_for(files[2].exists)
        old_copy = read(files[2]).assign(label="class 7", **{CONCEPT: ""})
        one.answer(CONCEPT, "yes")
        one.move()
        one.answer("label", "class 1")
        wait_for(lambda: len(read(files[2])) == 2)
        old_copy.to_csv(files[2], index=False)
        one.answer(CONCEPT, "no")
    assert sorted(read(files[2])[["label", CONCEPT]].to_numpy().tolist()) == [["class 1", "no"], ["class 7", "yes"]]


def test_a_table_that_cannot_be_read_is_left_alone_and_the_page_says_so(files):
    with labelling(*files) as person:
        one = person("one")
        files[2].write_text("my\nown\nnotes")
        wait_for(lambda: "Answers are safe" in one.answer("label", "class 0")["problem"])
    assert files[2].read_text() == "my\nown\nnotes"
    files[2].unlink()
    assert label(*files).label.tolist() == ["class 0"]


def test_a_feature_that_is_no_number_is_named_and_not_taken_for_another_sample(files):
    table = label(*files, count=2)
    table.loc[1, "feature:3"] = "#REF!"
    table.to_csv(files[2], index=False)
    with pytest.raises(UserError, match=r"Row 3, column 'feature:3': '#REF!' is not a number"):
        label(*files)


def test_a_deleted_photo_and_a_renamed_folder_keep_their_rows(images):
    model, folder, labels = images
    before = label(*images, count=3)
    (labels.parent / before.image[0]).unlink()
    after = label(model, folder.rename(folder.with_name("birds")), labels)
    assert after.drop(columns="image").equals(before.drop(columns="image"))
    assert after.image.tolist() == [before.image[0], *before.image[1:].str.replace("images/", "birds/")]


def test_another_photo_under_an_old_name_gets_none_of_its_labels(images, photos):
    before = label(*images, count=3)
    shutil.copy(photos / "images/photo 50.jpg", images[2].parent / before.image[0])
    assert label(*images).image.tolist() == before.image[1:].tolist()


def test_an_unreadable_photo_is_left_out(images):
    (images[1] / "photo 0.jpg").write_text("no image")
    with labelling(*images) as person:
        one = person("one")
        names = [one.case["name"], *(case["name"] for case in iter(one.move, None))]
    assert sorted(names) == [f"photo {number}.jpg" for number in range(1, 6)]


def test_a_second_batch_adds_to_the_first(files):
    model, data, labels = files
    first = label(*files, count=3)
    blobs()[20:30].filter(like="feature:").to_csv(data, index=False)
    both = label(model, data, labels, count=2)
    assert len(both) == 5
    assert both[:3].equals(first)


def test_a_second_server_on_the_same_file_is_refused(files):
    with labelling(*files), pytest.raises(UserError, match="Another server has"):
        label(*files)


def test_neither_the_data_nor_a_file_of_the_users_is_replaced(files):
    model, data, labels = files
    with pytest.raises(UserError, match="is an input of this command"):
        label(model, data, data, overwrite=True)
    own = blobs()[20:25]
    own.to_csv(labels, index=False)
    with pytest.raises(UserError, match="didn't write it"):
        label(*files)
    assert sorted(file.name for file in labels.parent.iterdir()) == ["labels.csv", "new.csv"]
    assert label(*files, overwrite=True).label.tolist() == own.label.tolist()


@pytest.mark.parametrize("stored", ["v3/labels.answers.jsonl", "v4/labels.answers.sqlite"])
def test_each_format_of_the_journal_opens_whole(files, stored):
    shutil.copy(SAMPLES / stored, files[2].parent)
    for _ in range(2):
        saved = label(*files)[["feature:0", "rater", "label", CONCEPT]]
        assert saved.to_numpy().tolist() == [[str(blobs()["feature:0"][1]), "(unnamed)", "class 1", "no"]]


def test_a_table_of_the_release_without_raters_keeps_its_mends(files):
    shutil.copy(SAMPLES / "v3/labels.answers.jsonl", files[2].parent)
    earlier = blobs()[1:2].filter(like="feature:").assign(label="class 5", **{"a::c1": "no"})
    earlier.to_csv(files[2], index=False)
    assert label(*files)[["rater", "label", CONCEPT]].to_numpy().tolist() == [["(unnamed)", "class 5", "no"]]


def test_a_newer_journal_is_refused(tmp_path):
    Journal(tmp_path / "labels.csv").close()
    with closing(sqlite3.connect(tmp_path / "labels.answers.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="newer cbmsweep"):
        Journal(tmp_path / "labels.csv")
