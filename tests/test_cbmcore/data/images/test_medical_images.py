"""Images as scanners, microscopes and phones save them. The class is always in what a careless reader drops."""

import sys

import numpy as np
import pandas as pd
import pillow_heif
import pydicom
import pytest
from PIL import Image

import cbmcore
from cbmcore import UserError
from cbmcore.data.images.decoding import Decoding
from cbmcore.data.images.inputs import open_image

from support import invoke

CONFIG = {"data.name": "table", "model.name": "cbm", "backbone.name": "small_cnn", "backbone.image_size": 16}
CONFIG |= {"train.epochs": 15, "train.batch_size": 8, "train.head_lr": 0.03}


def scene(rng, label, shape=(16, 16)):
    """From 0 to 1. Two bits of the class light the top and the bottom quarter."""
    values, edge = rng.uniform(0, 0.2, shape), shape[0] // 4
    values[:edge] += 0.7 * (label & 1)
    values[-edge:] += 0.7 * (label >> 1)
    return values


def twelve_bit(rng, label, file):
    Image.fromarray((1030 + 150 * scene(rng, label)).astype(np.uint16)).save(file := file.with_suffix(".png"))
    return file


def floats(rng, label, file):
    Image.fromarray((scene(rng, label) / 1000 - 3).astype(np.float32)).save(file := file.with_suffix(".tif"))
    return file


def paged(rng, label, file, pages=3):
    first, *others = (Image.fromarray((255 * scene(rng, label * (page > 0))).astype(np.uint8)) for page in range(pages))
    file = file.with_suffix(".tif")
    first.save(file, save_all=True, append_images=others)
    return file


def tall(rng, label, file):
    Image.fromarray((255 * scene(rng, label, (64, 16))).astype(np.uint8)).save(file := file.with_suffix(".png"))
    return file


def heic(rng, label, file):
    pillow_heif.from_pillow(Image.fromarray((255 * scene(rng, label)).astype(np.uint8)).convert("RGB")).save(
        file := file.with_suffix(".HEIC")
    )
    return file


def save_dicom(file, stored, kind="MONOCHROME2", **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data(stored.astype(np.uint16), kind, 12)
    scan.update(tags)
    scan.save_as(file, enforce_file_format=True)
    return file


def dicom(rng, label, file):
    return save_dicom(file.with_suffix(".dcm"), 1030 + 150 * scene(rng, label), RescaleSlope=1, RescaleIntercept=-1024)


def table_of(save, folder):
    rng, labels = np.random.default_rng(0), np.arange(80) % 4
    files = [save(rng, label, folder / str(row)).name for row, label in enumerate(labels)]
    pd.DataFrame({"image": files, "label": labels, "top": labels & 1, "bottom": labels >> 1}).to_csv(
        folder / "t.csv", index=False
    )
    return folder / "t.csv"


@pytest.mark.parametrize("save", [twelve_bit, floats, paged, tall, dicom, heic])
def test_the_class_reaches_the_network_and_the_export_reads_as_training_did(save, tmp_path):
    run = cbmcore.train(CONFIG, table_of(save, tmp_path))
    seen, model = run.observe("test"), cbmcore.Predictor(cbmcore.export(run, tmp_path / "model"))
    assert cbmcore.evaluate(run)["accuracy", 2] >= 0.9
    said = [model.encode(path).state for path in run.dataset.inputs.take(seen.rows).paths()]
    np.testing.assert_allclose(np.stack(said), seen.state, atol=1e-3)


def test_one_window_comes_from_the_training_images_unless_it_is_given(tmp_path):
    table = table_of(twelve_bit, tmp_path)
    dataset = cbmcore.load("table", table)
    assert dataset.inputs.decoding.window == pytest.approx((1030, 1165), abs=1.5)
    Image.fromarray(np.full((16, 16), 4000, np.uint16)).save(dataset.inputs.paths()[dataset.rows("test")[0]])
    assert cbmcore.load("table", table).inputs.decoding == dataset.inputs.decoding
    dim, bright = (np.asarray(open_image(tmp_path / f"{row}.png", dataset.inputs.decoding)).max() for row in (4, 5))
    assert dim < 60
    assert bright > 240
    assert cbmcore.load("table", table, window="1000,1500").inputs.decoding.window == (1000, 1500)
    with pytest.raises(UserError, match=r"19 of 80 images come out blank, such as 4.png.*data.window=LOW,HIGH"):
        cbmcore.load("table", table, window="0,4096")
    with pytest.raises(UserError, match="two rising numbers"):
        cbmcore.load("table", table, window="9,1")


@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
def test_dicom_follows_its_rescale_its_window_and_its_kind_of_grey(kind, tmp_path):
    tags = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": 40, "WindowWidth": 400}
    file = save_dicom(tmp_path / "scan", np.arange(400, 656).reshape(16, 16), kind, **tags)
    scan = pydicom.dcmread(file)
    windowed = pydicom.pixels.apply_voi_lut(pydicom.pixels.apply_modality_lut(scan.pixel_array, scan), scan)
    expected = 255 * (windowed - windowed.min()) / np.ptp(windowed)
    shown = np.asarray(open_image(file, Decoding()))[..., 0]
    np.testing.assert_allclose(shown, 255 - expected if kind == "MONOCHROME1" else expected, atol=1.5)


@pytest.mark.parametrize(("save", "library"), [(dicom, "pydicom"), (heic, "pillow_heif")])
def test_without_the_extra_the_message_gives_the_install_command(save, library, tmp_path, monkeypatch):
    file = save(np.random.default_rng(0), 1, tmp_path / "a")
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UserError, match=r"pip install '.\[medical\]'"):
        open_image(file, Decoding())


def test_four_pages_are_refused_with_what_to_do(tmp_path):
    with pytest.raises(UserError, match=r"4 pages or channels.*Save the three that matter"):
        open_image(paged(np.random.default_rng(0), 1, tmp_path / "a", pages=4), Decoding())


@pytest.mark.parametrize(("fit", "is_whole"), [("stretch", True), ("pad", True), ("crop", False)])
def test_the_contact_sheet_shows_what_each_fit_keeps(fit, is_whole, tmp_path):
    flags = ["--set", f"data.fit={fit}", "--set", "backbone.name=small_cnn", "--sheet", tmp_path / "sheet.png"]
    invoke("describe", "--data", table_of(tall, tmp_path), *flags)
    sheet = np.asarray(Image.open(tmp_path / "sheet.png").convert("L"))
    unlit, lit = (sheet[144 * row + 20 : 144 * row + 30, 60:68].mean() for row in (0, 1))
    assert (lit - unlit > 100) == is_whole


@pytest.fixture
def by_class(tmp_path):
    """Class folders in train, valid and test, with a table of the classes."""
    rng = np.random.default_rng(0)
    for split in ("train", "valid", "test"):
        for label in range(2):
            folder = tmp_path / f"photos/{split}/kind {label}"
            folder.mkdir(parents=True)
            for row in range(3):
                (heic if row else tall)(rng, label, folder / str(row))
    (tmp_path / "classes.csv").write_text("label,top\nkind 0,0\nkind 1,1\n")
    (tmp_path / "d.yaml").write_text("table: classes.csv\nimage_folders: photos\ntarget: label")
    return tmp_path / "d.yaml"


def test_class_folders_in_split_folders_lose_no_photo_without_a_word(by_class):
    folder = by_class.parent / "photos/train/kind 0"
    (folder / ".thumbnails").mkdir()
    for name in ("._0.png", ".thumbnails/0.png", "notes.txt"):
        (folder / name).write_text("no image")
    dataset = cbmcore.load("table", by_class)
    assert np.bincount(dataset.split).tolist() == [6, 6, 6]
    assert "passed over: 1 (.txt)" in dataset.notes[0]
    assert all(
        ("/valid/" in name) == (split == 1) for name, split in zip(dataset.inputs.names, dataset.split, strict=True)
    )
    for name in ("a.CR2", "b.cr2"):
        (folder / name).write_text("raw")
    with pytest.raises(UserError, match=r"may be images.*2 \(.cr2\)"):
        cbmcore.load("table", by_class)


@pytest.mark.parametrize("name", ["cbm", "matryoshka", "minimal"])
def test_the_defaults_learn_a_dataset_that_fits_in_one_batch(name, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(80) % 4
    frame = pd.DataFrame([scene(rng, label).ravel() for label in labels]).add_prefix("feature:")
    table = tmp_path / "t.csv"
    frame.assign(label=labels, top=labels & 1, bottom=labels >> 1).to_csv(table, index=False)
    for seed in range(3):
        values = cbmcore.evaluate(cbmcore.train({"data.name": "table", "model.name": name}, table, seed))
        assert min(values["accuracy", 2], values["corrected_accuracy", 2]) >= 0.9
