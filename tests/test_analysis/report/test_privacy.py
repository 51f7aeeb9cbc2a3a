"""A report or an export is sent to others, so by default it holds nothing that is private."""

import base64
import re
import shutil

import pandas as pd
import pytest

import analysis
import cbmcore
from analysis import artefacts
from analysis.report import command as report
from cbmcore.store.privacy import private, shareable
from cbmcore.swept import planned_dataset
from sweeps import Arm, Study
from sweeps.engine.execution.failures import message_for
from sweeps.engine.execution.worker import record_failure

from support import photo_table, sweep_here

MARKER = "zq7private"
BASE = {"data.name": "table", "model.name": "cbm", "train.epochs": 1, "eval.policies": "prefix", "eval.metrics": ""}
PHOTOS = BASE | {"backbone.name": "small_cnn", "backbone.image_size": 8}


def everything_in(folder):
    """Its files' names and bytes, and the images that a page embeds."""
    data = b"".join(str(f.relative_to(folder)).encode() + f.read_bytes() for f in folder.rglob("*") if f.is_file())
    return data + b"".join(map(base64.b64decode, re.findall(rb"base64,([\w+/=]+)", data)))


@pytest.fixture(scope="module")
def marked(generated, tmp_path_factory):
    """Studies of images and of texts, with the marker in every path, file name, text and JPEG comment."""
    folder = tmp_path_factory.mktemp("home") / f"O'Neil's data {MARKER}"
    folder.mkdir()
    table = photo_table(folder, f"Jo {MARKER}", f"comment {MARKER}".encode()).rename(folder / f"{MARKER}.csv")
    pd.read_csv(table).to_csv(table)  # With row numbers, which a note mentions.
    (folder / f"images/Jo {MARKER} 3.jpg").unlink()
    order = folder / f"order {MARKER}.txt"
    order.write_text("\n".join(f"{'ab'[j // 4]}::c{j}" for j in range(8)))
    arms = [Arm("a", grid={"model.order": ["mrmr", str(order)]}), Arm("broken", {"model.dropout": 0.1})]
    study = folder / f"study_{MARKER}.py"
    study.write_text(f"from sweeps import Arm, Study\nSTUDY = Study('?', {arms!r}, {PHOTOS!r}, seeds=1, name='photos')")
    sweep_here(study, folder / "photos", data=table, pinned={"train.lr": 0.1})
    schedule = sweep_here(study, folder / "photos", data=table)
    (job,) = (run.job for run in schedule.runs.values() if "broken" in run.uses)
    schedule.store.forget(job.run_id)
    record_failure(job, message_for(ValueError(f"the text {MARKER}"), job))

    reviews = pd.read_csv(generated("reviews") / "reviews.csv")
    reviews.assign(review=f"{MARKER} " + reviews.review).to_csv(folder / "reviews.csv", index=False)
    keys = BASE | {"data.text": "review", "backbone.name": str(shutil.copytree(generated("bert"), folder / "bert"))}
    sweep_here(Study("?", [Arm("a")], keys, seeds=1, name="texts"), folder / "texts", data=folder / "reviews.csv")
    return folder


def test_no_byte_of_a_default_report_or_export_holds_the_marker(marked, tmp_path):
    assert (
        report.main([str(marked / "photos"), str(marked / "texts"), str(marked / "none"), "--out", str(tmp_path)]) == 0
    )
    for study in ("photos", "texts"):
        for run_id in analysis.load(marked / study).runs.query("status == 'done'").run_id:
            cbmcore.Predictor(cbmcore.export(marked / study, tmp_path / run_id, run=run_id))
    data = everything_in(tmp_path)
    assert b"ValueError" in data
    assert b"Partial copy" in data
    assert b"Some mistakes" in data
    assert MARKER.encode() not in data
    assert str(marked.parent).encode() not in data
    assert b"image/jpeg" not in data


def test_samples_are_shown_when_asked_for_without_their_metadata(marked, tmp_path, monkeypatch):
    monkeypatch.setattr(artefacts, "_CHAPTERS", {"Mistakes": artefacts._CHAPTERS["Mistakes"]})
    assert report.main([str(marked / "photos"), str(marked / "texts"), "--out", str(tmp_path), "--samples"]) == 0
    data = everything_in(tmp_path)
    assert b"This report holds samples" in data
    assert b"image/jpeg" in data
    assert f"images/Jo {MARKER}".encode() in data
    assert f"{MARKER} good".encode() in data
    assert b"comment" not in data
    assert str(marked.parent).encode() not in data


def test_the_store_holds_no_copy_of_a_sample_and_a_report_says_when_the_data_has_gone(tmp_path, capsys):
    table = photo_table(tmp_path, MARKER)
    sweep_here(Study("?", [Arm("a")], PHOTOS, seeds=1), tmp_path / "out", data=table)
    mistakes = pd.read_parquet(tmp_path / "out/mistakes")
    assert len(mistakes) == 4
    assert mistakes[["text", "image"]].isna().all(axis=None)

    table.unlink()
    planned_dataset.cache_clear()
    assert report.main([str(tmp_path / "out"), "--samples"]) == 0
    assert "Some samples can't be shown" in capsys.readouterr().out


def test_turning_stored_samples_off_removes_them(tmp_path):
    study, table = Study("?", [Arm("a")], PHOTOS, seeds=1), photo_table(tmp_path)
    sweep_here(study, tmp_path / "out", data=table, pinned={"train.lr": 0.1})
    sweep_here(study, tmp_path / "out", data=table)
    assert len(list(tmp_path.glob("out/mistakes/*"))) == 2
    assert sweep_here(study, tmp_path / "out", data=table, pinned={"eval.mistakes": False}).trained == []
    assert not list(tmp_path.glob("out/mistakes/*"))
    assert not analysis.load(tmp_path / "out", all_runs=True).problems


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("cbmsweep run s --data /home/jo/t.csv --set train.lr=0.1", "cbmsweep run s --data PATH --set train.lr=0.1"),
        ("run --out 's3://b/k?x=1' --set 'model.order=/a b/c'", "run --out 'PATH' --set 'model.order=PATH'"),
        ("STUDY.run(data='/a b/c.csv', set={'k': \"/jo's/x\"})", "STUDY.run(data='PATH', set={'k': \"PATH\"})"),
        (f"3 rows were left out: {private('a b.jpg, c.jpg')}.", "3 rows were left out: …."),
        ("hf:facebook/dinov2-small and/or 3/4", "hf:facebook/dinov2-small and/or 3/4"),
    ],
)
def test_shareable(text, shared):
    assert shareable(text) == shared
