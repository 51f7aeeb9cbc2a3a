"""The correction page, in a real browser."""

import os
import re
import shutil
import socket
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager

import pandas as pd
import pytest
from playwright.sync_api import expect

import analysis
import cbmcore
from cbmcore import Predictor, UserError
from sweeps.serve.pile import load_queue
from sweeps.serve.visit import Visit

from support import CBMSWEEP, SAMPLES, blobs, invoke, model_config, photo_table, sweep_here, wait_for

ODD = "<img src=x onerror=alert(1)>${7*7}{{value}}"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    table = photo_table(folder)
    pd.read_csv(table).rename(columns={"a::c0": ODD}).to_csv(table, index=False)
    keys = {"backbone.name": "small_cnn", "backbone.image_size": 12, "train.epochs": 2}
    cbmcore.export(cbmcore.train(model_config("evidence", table) | keys, table), folder / "model")
    return folder


@contextmanager
def serving(*arguments, **options):
    command = [*CBMSWEEP, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            yield re.search(r"http://[\d.:]+\d", server.stdout.readline())[0]
        finally:
            server.kill()


def status_of(url, **headers):
    try:
        return (
            urllib.request.build_opener(urllib.request.ProxyHandler({}))
            .open(urllib.request.Request(url, headers=headers))
            .status
        )
    except urllib.error.HTTPError as error:
        return error.code


def test_a_correction_lands_in_the_saved_table_and_survives_a_reload_and_a_kill(photos, page, tmp_path):
    with serving(photos / "model", "--data", photos / "images", cwd=tmp_path) as address:
        page.goto(address)
        page.get_by_role("button", name="Next").click()
        expect(page.locator(".steps")).to_contain_text("2 of 96")
        concept = page.locator(".concepts > .concept", has_text=ODD)
        concept.get_by_role("button", name="yes").click()
        expect(concept).to_contain_text("you said")
        other = page.locator(".concepts > .concept", has_text="c5")
        other.get_by_role("button", name="can't tell").click()
        expect(other.get_by_role("button", name="can't tell")).to_have_attribute("aria-pressed", "true")
        page.get_by_label("Your class").select_option("class 3")
        saved = pd.read_csv(wait_for(lambda: next(tmp_path.glob("labels.csv"), None)))
        assert saved.drop(columns="image").to_dict("records") == [{"label": "class 3", ODD: "yes"}]
        assert (tmp_path / saved.image[0]).is_file()

        page.reload()
        expect(concept).to_contain_text("you said")
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert (
            status_of(f"{address}/gradio_api/file={tmp_path / 'labels.csv'}")
            == 403
            == status_of(address, Host="a.example")
        )
        with pytest.raises(UserError, match=r"Can't listen on 127.0.0.1.*in use.*--port"):
            invoke("serve", photos / "model", "--port", address.rpartition(":")[2])
        page.goto("about:blank")
    model = Predictor(photos / "model")
    visit = Visit(model, load_queue(model, photos / "images", tmp_path / "labels.csv", False, None, "utf-8"))
    assert (visit.position, visit.said.label, visit.said.concepts) == (1, "class 3", {ODD: "yes", "b::c5": ""})


def test_two_visitors_share_nothing_and_a_damaged_upload_leaves_the_case(photos, page, tmp_path):
    (tmp_path / "broken.jpg").write_text("no image")
    with serving(photos / "model", env=os.environ | {"CBMSWEEP_PASSWORD": "sesame"}) as address:
        page.goto(address)
        assert status_of(f"{address}/config") == 401
        page.get_by_label("username").fill("anyone")
        page.get_by_label("password").fill("sesame")
        page.get_by_role("button", name="Login").click()
        page.locator("input[type=file]").set_input_files(photos / "images/photo 0.jpg")
        chances = page.locator(".verdict").inner_text()
        page.locator(".question").get_by_role("button", name="no", exact=True).click()
        expect(page.locator(".verdict")).not_to_have_text(chances, use_inner_text=True)
        page.locator("input[type=file]").set_input_files(tmp_path / "broken.jpg")
        expect(page.get_by_role("alert").filter(has_text="broken")).to_have_text(
            "broken.jpg: it is no image of a known format"
        )
        (tmp_path / "large.jpg").write_bytes(bytes(51 * 2**20))
        page.locator("input[type=file]").set_input_files(tmp_path / "large.jpg")
        expect(page.locator(".message[role=alert]")).to_have_text("large.jpg is over the limit of 50 MB.")
        expect(page.locator(".said")).to_have_count(1)

        second = page.context.new_page()
        second.goto(address)
        second.locator("input[type=file]").set_input_files(photos / "images/photo 0.jpg")
        expect(second.locator(".verdict")).to_have_text(chances, use_inner_text=True)
        second.close()
        page.goto("about:blank")


def test_another_address_needs_a_password(photos, monkeypatch):
    monkeypatch.delenv("CBMSWEEP_PASSWORD", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *given, **more: pytest.fail("It listened."))
    with pytest.raises(UserError, match="Set a password"):
        invoke("serve", photos / "model", "--host", "0.0.0.0")


@pytest.fixture(scope="module")
def rows_model(table, tmp_path_factory):
    return Predictor(cbmcore.export(cbmcore.train(model_config("cbm", table), table), tmp_path_factory.mktemp("rows")))


def test_labelling_and_retraining_form_a_loop_of_what_the_person_said(rows_model, tmp_path):
    frame = blobs(80, seed=0)
    frame.filter(like="feature:").to_csv(tmp_path / "new.csv", index=False)
    pile = load_queue(rows_model, tmp_path / "new.csv", tmp_path / "labels.csv", False, None, "utf-8")
    chances = [rows_model.predict(case.encoded).probability or 0 for case in pile.cases]
    assert chances == sorted(chances)
    visit, truth = Visit(rows_model, pile), frame.set_index(frame["feature:0"].astype("float32"))
    for _ in range(60):
        row = truth.loc[visit.case.sample[0]]
        visit.answer("a::c1", ["no", "yes"][row["a::c1"]])
        visit.answer("a::c2", "yes")
        visit.answer("a::c2", None)
        visit.answer(None, row.label)
        visit.move(1)
    for concept, value, message in (
        ("a::c9", "yes", "Unknown concept"),
        ("a::c1", "maybe", "yes or no"),
        (None, "x", "Unknown class"),
    ):
        with pytest.raises(UserError, match=message):
            visit.answer(concept, value)
    pile.answers.close()
    saved = cbmcore.load("table", tmp_path / "labels.csv")
    rows = truth.loc[saved.inputs.values[:, 0]]
    assert [c.name for c in saved.concepts] == ["a::c1"]
    assert saved.concept_values[:, 0].tolist() == rows["a::c1"].tolist()
    assert [saved.target.values[label] for label in saved.labels] == rows.label.tolist()
    assert len(saved) == 60
    sweep_here("custom", tmp_path / "out", data=tmp_path / "labels.csv", arms=("evidence",))
    assert set(analysis.load(tmp_path / "out").runs.status) == {"done"}


def test_neither_the_data_nor_an_edited_table_is_replaced(rows_model, table, tmp_path):
    with pytest.raises(UserError, match="is an input of this command"):
        load_queue(rows_model, table, table, True, None, "utf-8")
    (tmp_path / "labels.csv").write_text("mine")
    with pytest.raises(UserError, match="didn't write"):
        load_queue(rows_model, table, tmp_path / "labels.csv", False, None, "utf-8")
    assert [file.name for file in tmp_path.iterdir()] == ["labels.csv"]


def test_a_stored_journal_opens_also_if_a_kill_cut_its_last_line(rows_model, tmp_path):
    shutil.copy(SAMPLES / "v3/labels.answers.jsonl", tmp_path)
    blobs().filter(like="feature:").to_csv(tmp_path / "new.csv", index=False)
    load_queue(rows_model, tmp_path / "new.csv", tmp_path / "labels.csv", False, None, "utf-8").answers.close()
    saved = pd.read_csv(tmp_path / "labels.csv")
    assert saved[["feature:0", "label", "a::c1"]].to_numpy().tolist() == [[blobs()["feature:0"][1], "class 1", "no"]]
