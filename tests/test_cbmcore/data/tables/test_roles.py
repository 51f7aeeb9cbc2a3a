"""A column is a concept unasked only if it plainly is one, and what can't be right is refused."""

import shlex

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageOps

import cbmcore
from cbmcore import UserError
from cbmcore.data.images.inputs import open_image

from support import blobs, invoke, noise, photo_table, sweep_here

RNG = np.random.default_rng(0)
ROWS = np.arange(200)
PLAIN = noise(200, features=6)


def load(folder, frame, description="", **keys):
    frame.to_csv(folder / "t.csv", index=False)
    (folder / "d.yaml").write_text(f"table: t.csv\n{description}")
    return cbmcore.load("table", folder / ("d.yaml" if description else "t.csv"), **keys)


def scene(seed, size=(64, 48)):
    """A smooth picture, as a photo is."""
    pixels = np.random.default_rng(seed).integers(30, 200, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


UNCLEAR = {
    "size": (RNG.normal(size=200).round(2), "holds many numbers"),
    "patient_id": (ROWS // 4, "may name subjects"),
    "serial": (ROWS, "may be an id"),
    "taken": (pd.date_range("2020", periods=200).astype(str), "may be a time"),
    "side": ([f"{row}.png" for row in ROWS], "may name files"),
    "xmin": (ROWS % 7, "may belong to a box"),
    "weight": (ROWS % 3 + 1, "sample weights, which cbmsweep doesn't support"),
    "second": (np.roll(PLAIN.label, 1), "a rater's vote"),
}


def test_one_message_names_every_column_without_a_role_and_its_command_drafts_a_description(tmp_path):
    with pytest.raises(UserError) as refusal:
        load(tmp_path, PLAIN.assign(**{name: values for name, (values, _) in UNCLEAR.items()}))
    heading, *lines, advice = str(refusal.value).splitlines()
    assert heading.startswith("8 column(s) need a role")
    for line, (name, (_, role)) in zip(lines, UNCLEAR.items(), strict=True):
        assert f"'{name}'" in line
        assert role in line
    invoke(*shlex.split(advice.partition("cbmsweep ")[2]))
    drafted = cbmcore.load("table", tmp_path / "dataset.yaml")
    assert [concept.name for concept in drafted.concepts] == ["red", "raw", "size"]
    assert (drafted.other_columns["patient_id"], drafted.other_columns["taken"]) == ("group", "time")


def test_a_prefix_a_key_or_a_description_settles_it(tmp_path):
    frame = PLAIN.assign(size=UNCLEAR["size"][0], shade=RNG.choice(["pale", "dark", "mixed"], 200))
    settled = [
        load(tmp_path, frame.rename(columns={"size": "concept:size"})),
        load(tmp_path, frame, continuous="size"),
        load(tmp_path, frame, unassigned="concepts"),
        load(tmp_path, frame.assign(serial=ROWS), "target: label\nconcepts: [red, raw, size, shade]"),
    ]
    assert len({dataset.fingerprint for dataset in settled}) == 1
    assert [concept.kind for concept in settled[0].concepts] == ["binary", "binary", "continuous", "categorical"]


def test_a_description_must_place_a_column_that_is_named_like_a_subject(tmp_path):
    frame, description = PLAIN.assign(PatientID=ROWS // 4), "target: label\nconcepts: [red]\n"
    with pytest.raises(UserError, match=r"'PatientID' .* may name subjects.*data.group=none"):
        load(tmp_path, frame, description)
    assert len(np.unique(load(tmp_path, frame, description + "group: PatientID").groups)) == 50
    assert load(tmp_path, frame, description + "group: none").groups is None


def test_a_column_keeps_each_of_its_roles(tmp_path):
    frame = PLAIN.assign(site=[f"s{row % 10}" for row in ROWS])
    dataset = load(tmp_path, frame, group="site", subgroups="site", nuisances="site")
    assert len(np.unique(dataset.groups)) == 10
    assert [dataset.subgroups[0][0].name, dataset.nuisances[0].name] == ["site", "site"]


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%d %B %Y", "%Y%m%d"])
def test_time_cuts_the_splits_in_order(form, tmp_path):
    days = RNG.permutation(200) // 2
    frame = PLAIN.assign(taken=(pd.Timestamp("2020-01-13") + pd.to_timedelta(days, "D")).strftime(form))
    dataset = load(tmp_path, frame, "target: label\ntime: taken")
    spans = [(days[dataset.rows(split)].min(), days[dataset.rows(split)].max()) for split in ("train", "val", "test")]
    assert spans == [(0, 59), (60, 74), (75, 99)]
    with pytest.raises(UserError, match=r"can't go with data\.folds"):
        load(tmp_path, frame, "target: label\ntime: taken", folds=3)


def test_a_date_that_may_have_its_day_or_its_month_first_is_refused(tmp_path):
    frame = PLAIN.assign(taken=[f"{row % 12 + 1}/{row // 20 + 1}/2020" for row in ROWS])
    with pytest.raises(UserError, match="its day or its month first"):
        load(tmp_path, frame, "target: label\ntime: taken")
    dataset = load(tmp_path, frame, "target: label\ntime: {column: taken, format: '%d/%m/%Y'}")
    assert dataset.rows("test").min() >= 140


@pytest.mark.parametrize("box", ["[x, y, right, bottom]", "{left: x, top: y, width: w, height: h}"])
def test_boxes_crop_their_image_and_share_its_split(box, tmp_path):
    for photo in range(30):
        scene(photo).save(tmp_path / f"{photo}.png")
    frame = noise(60, features=0).assign(image=[f"{row // 2}.png" for row in range(60)], x=[2, 30] * 30, y=5, w=20, h=9)
    frame = frame.assign(right=frame.x + 20, bottom=14)
    description = f"target: label\nconcepts: [red, raw]\nbox: {box}"
    dataset = load(tmp_path, frame, description)
    shown = open_image(dataset.inputs.samples()[3], dataset.inputs.decoding)
    np.testing.assert_equal(np.asarray(shown), np.asarray(scene(1))[5:14, 30:50])
    assert (dataset.split[::2] == dataset.split[1::2]).all()
    with pytest.raises(UserError, match=r"30 box\(es\) lie outside their image"):
        load(tmp_path, frame.assign(x=frame.x + 40, right=frame.right + 40), description)


def test_coco_and_sample_weights_are_refused_by_name(tmp_path):
    (tmp_path / "c.json").write_text('{"images": [],\n"annotations": [{"category_id": 1}]}')
    with pytest.raises(UserError, match="COCO"):
        cbmcore.load("table", tmp_path / "c.json")
    with pytest.raises(UserError, match="sample weights"):
        load(tmp_path, PLAIN, "target: label\nweight: red")


FINER = PLAIN.label + (ROWS % 3).astype(str)
WRONG = {
    "a blank target": ({"label": np.where(ROWS % 2, "1", "")}, r"every sample needs a target.*`blank: NAME`.*100 rows"),
    "-1 as a class": ({"label": ROWS % 3 - 1}, r"'-1' may mean unknown.*`unknown: \[-1\]`.*67 rows"),
    "-1 as a grade": ({"grade": ROWS % 5 - 1}, r"'grade': '-1' may mean unknown.*40 rows"),
    "-999": ({"feature:0": np.where(ROWS < 9, -999, PLAIN["feature:0"])}, r"'-999.0' may mean unknown.*9 rows"),
    "amounts": ({"label": ROWS % 40 + 20}, r"40 different numbers, such as 20.*data.continuous=label"),
    "a renamed class": ({"sign": PLAIN.label == "ill"}, r"'sign' gives the target away in all 200 rows.*data.ignore"),
    "a finer class": ({"kind": FINER}, r"'kind' gives the target away.*'\w+0' always goes with"),
    "a copied feature": ({"feature:0": 7 * (PLAIN.label == "ill")}, r"input 'feature:0' gives the target away"),
}


@pytest.mark.parametrize(("columns", "message"), WRONG.values(), ids=WRONG)
def test_what_cannot_be_right_stops_with_a_count_an_example_and_a_key(columns, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(tmp_path, PLAIN.assign(**columns))


def test_a_concept_that_is_wrong_once_gives_nothing_away_and_a_measurement_may_be_minus_one(tmp_path):
    frame = PLAIN.assign(
        sign=(PLAIN.label == "ill") ^ (ROWS == 0), **{"feature:0": ROWS % 9 - 4, "feature:1": ROWS % 3 - 1}
    )
    assert len(load(tmp_path, frame).concepts) == 3


def test_one_input_with_two_classes(tmp_path):
    frame = pd.concat([PLAIN, PLAIN[:5].assign(label="other")])
    with pytest.raises(UserError, match=r"10 of 205 rows have the same input as.*`rater`.*data.conflicts=drop"):
        load(tmp_path, frame)
    assert [len(load(tmp_path, frame, conflicts=how)) for how in ("drop", "keep")] == [195, 205]
    coarse = noise(200, features=0).assign(**{"feature:age": RNG.integers(20, 80, 200)})
    assert len(load(tmp_path, coarse)) == 200


def test_most_images_missing(tmp_path):
    table = photo_table(tmp_path)
    for name in pd.read_csv(table).image[40:]:
        (tmp_path / name).unlink()
    with pytest.raises(UserError, match=r"56 of 96 rows have no image, such as .*photo 40.jpg.*missing_images=drop"):
        cbmcore.load("table", table)
    assert len(cbmcore.load("table", table, missing_images="drop")) == 40


def test_texts_that_the_encoder_cannot_read(generated, tmp_path):
    noise(40, features=0).assign(text=[f"อาหาร{'ก' * row}" for row in range(40)]).to_csv(
        tmp_path / "t.csv", index=False
    )
    config = {"data.name": "table", "model.name": "cbm", "backbone.name": str(generated("bert"))}
    with pytest.raises(UserError, match=r"40 of 40 texts become mostly \[UNK\].*100% of all tokens.*multilingual"):
        cbmcore.train(config, tmp_path / "t.csv")


def test_near_copies_share_a_split_and_other_pictures_do_not(tmp_path):
    changes = [
        lambda image: image,
        ImageOps.mirror,
        lambda image: ImageEnhance.Brightness(image).enhance(1.25),
        lambda image: image.rotate(90, expand=True).resize((36, 48)),
    ]
    for row in range(160):
        changes[row % 4](scene(row // 4)).save(tmp_path / f"{row}.jpg", quality=60 + 10 * (row % 4))
    frame = noise(40, features=0).loc[np.arange(160) // 4].assign(image=[f"{row}.jpg" for row in range(160)])
    dataset = load(tmp_path, frame)
    assert dataset.groups.tolist() == (np.arange(160) // 4).tolist()
    assert len(set(zip(dataset.groups, dataset.split, strict=True))) == 40
    assert load(tmp_path, frame, near_copies=False).groups is None


def test_a_file_name_matches_in_either_unicode_form(tmp_path):
    table = photo_table(tmp_path, "cafe\u0301")
    table.write_text(table.read_text().replace("e\u0301", "é"))
    assert len(cbmcore.load("table", table)) == 96


def test_a_frozen_backbone_is_not_augmented(tmp_path):
    with pytest.raises(UserError, match="augment, which has no effect"):
        sweep_here("custom", tmp_path, data=photo_table(tmp_path), grid={"train.augment": ["none", "flip"]})


def test_describe_and_rank_honour_the_keys_that_choose_rows(table):
    assert cbmcore.describe("table", table, max_classes=3).facts["Classes"].startswith("3 ")
    assert cbmcore.rank("table", table, split="all", max_classes=4).attrs["rows"] == 300
    assert cbmcore.describe("table", table, max_per_class=2).facts["Samples"].startswith("48:")


@pytest.mark.parametrize(
    ("keys", "message"), [({"window": "0,1"}, "for image files"), ({"binary": "split"}, "no concept")]
)
def test_a_key_that_could_have_no_effect_is_refused(keys, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(tmp_path, blobs(80).assign(split=["train"] * 64 + ["test"] * 16), **keys)
