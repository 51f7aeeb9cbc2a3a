"""Whom the server answers, and what it makes of absurd input."""

import base64
import os
import shutil
import socket
import ssl
import subprocess

import httpx2
import numpy as np
import pandas as pd
import pytest

import cbmcore
from cbmcore import Predictor, UserError
from sweeps.serve import app, visitors

from serving import client_of, serving
from support import invoke


@pytest.mark.parametrize("password", ["", "sesame"])
def test_only_its_own_host_and_origin_are_answered(rows_model, password):
    client = client_of(rows_model, password=password)

    def status(**headers):
        return client.get("/api/setup", headers=headers, auth=("anyone", password)).status_code

    for host in ("127.0.0.1:7860", "127.0.0.2", "localhost:9000", "[::1]:7860"):
        assert status(Host=host) == status(Host=host, Origin=f"http://{host}") == 200
        assert status(Host=host, Origin="http://a.example") == status(Host=host, Origin="null") == 403
        assert status(Host=host, Origin="http://127.0.0.1:1") == 403
    for host in ("a.example", "127.0.0.1.a.example", "[", ""):
        assert status(Host=host, Origin=f"http://{host}") == 403


@pytest.mark.parametrize(("password", "flags"), [("", []), ("sesame", []), ("", ["--certificate", "c", "--key", "k"])])
def test_another_address_needs_a_password_and_tls(rows_folder, monkeypatch, password, flags):
    monkeypatch.setenv("CBMSWEEP_PASSWORD", password)
    monkeypatch.setattr(socket, "create_server", lambda *given, **more: pytest.fail("It listened."))
    with pytest.raises(UserError, match=r"needs a password.*--certificate and --key.*SSH"):
        invoke("serve", rows_folder, "--host", "0.0.0.0", *flags)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_it_serves_https_behind_its_password(rows_folder, tmp_path):
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", tmp_path / "key.pem", "-out", tmp_path / "cert.pem"]
    subprocess.run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files], check=True)
    with pytest.raises(UserError, match="matching pair"):
        invoke("serve", rows_folder, "--certificate", tmp_path / "key.pem", "--key", tmp_path / "key.pem")
    flags = ["--certificate", tmp_path / "cert.pem", "--key", tmp_path / "key.pem"]
    trusted = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    with (
        serving(rows_folder, *flags, env=os.environ | {"CBMSWEEP_PASSWORD": "sésame"}) as address,
        httpx2.Client(base_url=address, verify=trusted, trust_env=False) as client,
    ):
        assert address.startswith("https://")
        assert client.get("/").status_code == client.get("/api/setup", auth=("a", "wrong")).status_code == 401
        assert client.get("/api/setup", auth=("a", "sésame"), headers={"Origin": address}).json()["concepts"]
        with pytest.raises(UserError, match=r"Can't listen on 127.0.0.1.*in use.*--port"):
            invoke("serve", rows_folder, "--port", address.rpartition(":")[2])


@pytest.mark.parametrize("megabytes", [1.01, 5])
def test_an_upload_past_the_limit_is_refused(photos, monkeypatch, megabytes):
    for module in (app, visitors):
        monkeypatch.setattr(module, "MOST_MEGABYTES", 1)
    upload = {"name": "a.jpg", "content": base64.b64encode(bytes(int(megabytes * 2**20))).decode()}
    reply = client_of(Predictor(photos / "model")).post("/api/sample", json={"images": {"": upload}})
    assert reply.json()["error"].endswith(" 1 MB.")


@pytest.fixture(scope="module", params=["weighed", "full"])
def clinic(request, tmp_path_factory):
    """A client of a model that reads a number and a word, and has a continuous concept."""
    folder = tmp_path_factory.mktemp("clinic")
    rng = np.random.default_rng(0)
    size = rng.normal(size=400)
    columns = {"size": size, "site": rng.choice(["arm", "leg"], 400), "depth": size + rng.normal(0, 0.1, 400)}
    columns |= {"has_edge_shape::jagged": size > 0, "label": np.digitize(size, [-0.5, 0.5])}
    pd.DataFrame(columns).to_csv(folder / "t.csv", index=False)
    (folder / "t.yaml").write_text(
        "table: t.csv\ntarget: label\nfeatures: [size, site]\nconcepts:\n  has_edge_shape::jagged:\n"
        "  depth: {question: 'How deep is it, in mm?', note: Measure at the centre.}\n"
    )
    config = {"data.name": "table", "model.name": "cbm", "backbone.name": "mlp", "train.epochs": 10}
    run = cbmcore.train(config, folder / "t.yaml")
    return client_of(Predictor(cbmcore.export(run, folder / "model", trust=request.param)))


def test_questions_are_words_and_a_row_is_a_form(clinic):
    setup = clinic.get("/api/setup").json()
    assert {(concept["text"], concept["note"]) for concept in setup["concepts"]} == {
        ("Edge shape: jagged?", ""),
        ("How deep is it, in mm?", "Measure at the centre."),
    }
    assert [(field["label"], field["choices"]) for field in setup["fields"]] == [("size", []), ("site", ["arm", "leg"])]


def is_refused_or_unfamiliar(reply):
    if reply.status_code == 400:
        return True
    state = reply.json()["state"]
    return state["is_unfamiliar"] and state["guess"] is None and state["question"] is None


@pytest.mark.parametrize("absurd", ["1e4", "-1e9", "1e30", "3e38", "1e39", "1e999", "inf", "nan", "12 mm", '"', "1\n2"])
def test_an_absurd_value_is_unfamiliar_or_refused(clinic, absurd):
    assert is_refused_or_unfamiliar(clinic.post("/api/sample", json={"cells": {"size": absurd, "site": "arm"}}))
    usual = clinic.post("/api/sample", json={"cells": {"size": "0,2", "site": "Leg"}})
    assert not is_refused_or_unfamiliar(usual)
    answer = {"token": "any token", "sample": usual.json()["case"]["key"], "column": "concept:depth", "value": absurd}
    assert is_refused_or_unfamiliar(clinic.post("/api/answer", json=answer))


@pytest.mark.parametrize("body", [b"", b"[]", b'{"cells": 1}', b'{"cells": {}}', b"\xff"])
def test_a_malformed_request_is_refused(clinic, body):
    assert {clinic.post(f"/api/{route}", content=body).status_code for route in ("sample", "answer")} == {400}
