"""What a user types, from a first sweep to a prediction."""

import json
import os
import shutil
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

import analysis
import cbmcore
from sweeps import Arm, Study

from support import CBMSWEEP, ROOT, cli, invoke, processes_of, sweep_here


def outside_sockets(session):
    """The TCP sockets of a session's processes that listen beyond loopback or lead off it."""
    inodes = set()
    for pid in processes_of(session):
        for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
            with suppress(OSError):
                inodes.add(os.readlink(descriptor).removeprefix("socket:[").removesuffix("]"))
    rows = [
        line.split()
        for kind in ("tcp", "tcp6")
        if (f := Path(f"/proc/net/{kind}")).exists()
        for line in f.read_text().splitlines()[1:]
    ]
    ends = [row[1 if row[3] == "0A" else 2] for row in rows if row[9] in inodes]
    return {end for end in ends if not end.split(":")[0].endswith(("7F", "01000000"))}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_local_sweep_with_its_dashboard_stays_on_this_machine_and_a_second_run_trains_nothing(tmp_path):
    requests, sockets = [], set()

    class Recorder(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Recorder) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{proxy.server_address[1]}"
        environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
        environment |= {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}
        command = [sys.executable, ROOT / "sweeps/demo.py", "--preset", "smoke", "--dashboard"]
        with (tmp_path / "log").open("w") as log:
            driver = subprocess.Popen(
                command, cwd=tmp_path, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            while driver.poll() is None:
                sockets |= outside_sockets(driver.pid)
                time.sleep(0.5)
        proxy.shutdown()
    output = (tmp_path / "log").read_text()
    assert (driver.returncode, requests, sockets) == (0, [], set()), output
    assert output.startswith("demo: preset smoke")
    assert "Ray dashboard: http://127.0.0.1:" in output
    assert len(list(tmp_path.glob("results/demo/tensorboard/*/events*"))) == 6 * 3

    before = pd.read_parquet(tmp_path / "results/demo/runs")
    assert "Preparing" not in cli("run", "demo", "--preset", "smoke", cwd=tmp_path)
    assert pd.read_parquet(tmp_path / "results/demo/runs").equals(before)
    assert "demo: finished" in cli("status", tmp_path / "results/demo")


def test_export_and_predict_in_a_new_process_without_ray(generated, tmp_path):
    pinned = {"backbone.pretrained": False, "backbone.name": "resnet10t", "train.epochs": 30, "eval.policies": "prefix"}
    arms = ("cbm (ours)", "matryoshka (ours)")
    sweep_here("mcbm_cub", tmp_path / "out", data=generated("cub"), pinned=pinned, arms=arms)
    assert "The budgets here are: " in cli(
        "export", tmp_path / "out", "--budget", 20, "--out", tmp_path / "model", expect=2
    )
    assert "the first seed of the config of matryoshka" in invoke(
        "export", tmp_path / "out", "--budget", 16, "--out", tmp_path / "model"
    )

    photos = shutil.copytree(generated("cub") / "CUB_200_2011/images/003.Bird", tmp_path / "photos")
    (photos / "broken.jpg").write_text("no image")
    data, model = cbmcore.load("cub", generated("cub")), cbmcore.Predictor(tmp_path / "model")
    truth = dict(zip((c.name for c in data.concepts), data.concept_values[data.labels == 2][0], strict=True))
    corrections = [
        word for name in model.concept_names for word in ("--correct", f"{name}={'yes' if truth[name] else 'no'}")
    ]
    no_ray = [sys.executable, "-c", "import sys; sys.modules['ray'] = sys.modules['optuna'] = None; " + CBMSWEEP[2]]
    done = subprocess.run(
        [*no_ray, "predict", tmp_path / "model", photos, "--json", *corrections], capture_output=True, text=True
    )
    lines = list(map(json.loads, done.stdout.splitlines()))
    *answers, broken = (line.get("predicted") for line in lines)
    assert (done.returncode, len(answers), broken) == (1, 12, None), done.stderr
    # So small a validation split makes the model doubt about one familiar photo in 20.
    assert set(answers) <= {"003.Bird", "unfamiliar"}
    assert answers.count("003.Bird") >= 11
    assert model.concept_names[0] in invoke("predict", tmp_path / "model", photos / "24.jpg")


@pytest.mark.slow
def test_the_worked_example_reaches_the_report_and_goes_stale_with_its_code(tmp_path):
    study = Path(shutil.copy(ROOT / "examples/tanh_cbm.py", tmp_path))
    flags = ["run", study, "--preset", "smoke", "--set", "data.samples=480", "--out", tmp_path / "out"]
    cli(*flags)
    tables = analysis.tables(analysis.load(tmp_path / "out"))
    assert tables["tanh_cbm/own_metrics"].set_index("Model").undecided.notna().to_dict() == dict.fromkeys(
        ["cbm", "minimal", "tanh"], True
    )

    study.write_text("# A comment.\n" + study.read_text().replace("seeds=ByPreset(1, 3", "seeds=ByPreset(1, 4"))
    assert "6 done, 0 failed, 0 running, 0 waiting" in cli(*flags, "--dry-run")
    study.write_text(study.read_text().replace("2 * correction.values - 1", "correction.values"))
    # Both of tanh's runs must be trained again. The other replicates only need the user's metric computed again.
    assert "2 done, 0 failed, 0 running, 4 waiting" in cli(*flags, "--dry-run")
    cli(*flags, "--arm", "cbm")
    best = analysis.tables(analysis.load(tmp_path / "out"))["tanh_cbm/best"].set_index("Model")
    assert best["Accuracy (%)"].notna().to_dict() == {"cbm": True, "minimal": True, "tanh": False}


def test_describe_and_rank(table, tmp_path):
    facts = invoke("describe", "table", "--data", table)
    assert all(text in facts for text in ("8 in 2 groups", "a::c0 = a::c3", "12.5% accuracy", "100.0% accuracy"))
    invoke(
        "rank", "table", "--data", table, "--split", "all", "--set", "data.ignore=a::c3", "--out", tmp_path / "rank.csv"
    )
    ranking = pd.read_csv(tmp_path / "rank.csv")
    assert list(ranking) == ["rank", "concept", "score", "relevance", "redundancy"]
    assert (len(ranking), ranking.concept[0], ranking.relevance[0]) == (7, "a::c0", pytest.approx(0.693147))


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from sweeps.cli.app import app; app(['list'], standalone_mode=False)", "torch ray pandas"),
        ("import analysis.report.page, analysis.report", "torch ray"),
    ],
)
def test_light_commands_import_nothing_heavy(code, absent):
    loaded = subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], capture_output=True, text=True, check=True
    )
    assert not set(absent.split()) & set(loaded.stdout.splitlines()[-1].split())


def test_export_evaluate_and_status_take_a_folder_of_several_stores(table, tmp_path):
    for name in ("cbm", "minimal"):
        keys = {"data.name": "table", "model.name": name, "train.epochs": 2}
        (latest,) = sweep_here(Study("?", [Arm(name)], keys, seeds=1, name=name), tmp_path / name, data=table).trained
    assert "2 run(s) evaluated" in invoke("evaluate", tmp_path, "--metric", "cka")
    assert analysis.load(tmp_path).metrics.query("metric == 'cka'").run_id.nunique() == 2
    assert f"Selected run {latest}" in invoke("export", tmp_path, "--out", tmp_path / "model")
    first = analysis.load(tmp_path / "cbm").runs.run_id.item()
    invoke("export", tmp_path, "--run", first[:6], "--out", tmp_path / "model")
    assert cbmcore.Predictor(tmp_path / "model").description["provenance"]["run_id"] == first
    assert invoke("status", tmp_path).count(": finished") == 2
