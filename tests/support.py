"""What several test files share: small data, the command line, and a sweep without Ray."""

import importlib
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from typer.testing import CliRunner

import analysis
from cbmcore.store.lease import Lease
from cbmcore.store.writer import Store
from cbmcore.swept import planned_dataset
from sweeps import Study
from sweeps.cli.app import app
from sweeps.engine.execution.run_log import run_log
from sweeps.engine.execution.worker import execute, needs_training
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile, find_study
from sweeps.engine.scheduling.recorder import recording
from sweeps.engine.scheduling.schedule import Schedule

ROOT = Path(__file__).parent.parent
SAMPLES = Path(__file__).parent / "samples"
CBMSWEEP = [sys.executable, "-c", "from sweeps.cli.app import main; main()"]


def blobs(rows=600, seed=0):
    """Eight classes with eight class-level binary concepts, seen through twelve noisy features."""
    rng = np.random.default_rng(seed)
    label = np.arange(rows) % 8
    bits = np.stack([label >> i & 1 for i in range(3)], 1)
    concepts = np.column_stack(
        [bits, bits[:, 0], bits[:, 0] ^ bits[:, 1], bits[:, 1] & bits[:, 2], label > 5, label == 0]
    )
    features = concepts @ rng.normal(size=(8, 12)) + rng.normal(0, 1.4, (rows, 12))
    columns = {"label": [f"class {n}" for n in label]}
    columns |= {f"{'ab'[j // 4]}::c{j}": concepts[:, j].astype(int) for j in range(8)}
    columns["nuisance:camera"] = np.where(features[:, 0] > 0, "x", "y")
    return pd.DataFrame(columns | {f"feature:{j}": features[:, j].round(4) for j in range(12)})


def noise(rows=400, seed=0, features=40):
    """Two equally common classes, two concepts and some features, none of which says anything of another."""
    rng = np.random.default_rng(seed)
    columns = {
        "label": rng.choice(["ill", "well"], rows),
        "red": rng.integers(2, size=rows),
        "raw": rng.integers(2, size=rows),
    }
    return pd.DataFrame(columns | {f"feature:{j}": rng.normal(size=rows).round(4) for j in range(features)})


def screening(rows=1200, seed=0):
    """A disease in one row of eight. Two signs show it, a third is noise, and the features are poor at site C."""
    rng = np.random.default_rng(seed)
    ill, site = rng.random(rows) < 1 / 8, rng.choice(["A", "B", "C"], rows)
    signs = (rng.random((rows, 2)) < np.where(ill, 0.9, 0.1)[:, None]).astype(int)
    features = np.repeat(signs, 2, 1) + rng.normal(size=(rows, 4)) * np.where(site == "C", 2, 0.5)[:, None]
    site = np.where(np.arange(rows) < 6, "<i>D", site)
    columns = {"label": np.where(ill, "<b>melanoma", "benign"), "veil": signs[:, 0], "streaks": signs[:, 1]}
    columns |= {"coin": rng.integers(2, size=rows), "site": site}
    return pd.DataFrame(columns | {f"feature:{j}": features[:, j].round(4) for j in range(4)})


def with_people(folder, rows=1500, frame=None):
    """A description of `blobs` with answer rates: people say yes to 70% of its true concepts, and 25% of the others."""
    frame = blobs(rows) if frame is None else frame
    frame.to_csv(folder / "birds.csv", index=False)
    (0.25 + 0.45 * frame.filter(regex="label|::").groupby("label").first()).to_csv(folder / "rates.csv")
    (folder / "people.yaml").write_text("table: birds.csv\ntarget: label\nanswer_rates: rates.csv\n")
    return folder / "people.yaml"


def answered(frame, yes_if_true, yes_if_false, seed=0):
    """A table of `blobs` in which a person's answers stand in the place of the true concepts."""
    concepts = frame.filter(like="::")
    draws = np.random.default_rng(seed).random(concepts.shape)
    answers = draws < np.where(concepts, yes_if_true, yes_if_false)
    return frame.assign(**dict(zip(concepts, answers.T.astype(int), strict=True)))


def swept(folder, frame, arms, seeds=3, **keys):
    """The results of a small study of this table."""
    base = {"data.name": "table", "model.name": "cbm", "train.epochs": 12, "train.lr": 0.03, "eval.policies": "prefix"}
    frame.to_csv(folder / "table.csv", index=False)
    sweep_here(
        Study("?", arms, base | keys, seeds, samples=3, papers=("Matryoshka", "Minimal")),
        folder / "out",
        data=folder / "table.csv",
    )
    return analysis.load(folder / "out")


def cli(*arguments, expect=0, **options):
    done = subprocess.run([*CBMSWEEP, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
    return done.stdout + done.stderr


def fresh_study(file):
    """As a new process would find it, also after an edit."""
    sys.modules.pop(Path(file).stem, None) if str(file).endswith(".py") else None
    importlib.invalidate_caches()
    planned_dataset.cache_clear()
    return find_study(str(file))


def sweep_here(study, out, preset="smoke", before_each=None, storage=None, **options):
    """The real plan, schedule, record, worker and store, one job after another in this process.

    The schedule that it returns has the ids of the runs that it `trained` and of those that it only `evaluated`.
    """
    file = fresh_study(study) if isinstance(study, str | Path) else study
    file = file if isinstance(file, StudyFile) else StudyFile(study.name or "test", study)
    store = Store(out)
    plan = Plan(file, preset, Options(**options), store.location)
    with Lease(store).held() as lease:
        schedule = Schedule(plan, store, storage)
        schedule.trained, schedule.evaluated = [], []
        with recording(schedule, lease) as recorder:
            while schedule.peek():
                job = schedule.start()
                recorder.update()
                if before_each:
                    before_each(schedule)
                (schedule.trained if needs_training(job) else schedule.evaluated).append(job.run_id)
                with run_log([job]):
                    outcome = execute(job, partial(schedule.is_pruned, job.run_id))
                schedule.finish(outcome)
    assert schedule.finished
    return schedule


def invoke(*arguments):
    """A command's output, from this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def json_rows(*arguments):
    """What a command prints with --json, without its notes."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return [json.loads(line) for line in result.stdout.splitlines()]


def values_of(evaluation, parts, split="test"):
    results = [evaluation.measure(part, split, repeats=2) for part in parts]
    return {(m.metric, m.level): m.value for result in results for m in result.measurements}


def wait_for(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def processes_of(session):
    """The live processes in a session, which Ray's daemons and workers share with the driver that started them."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if (
                os.getsid(int(folder.name)) == session
                and (folder / "stat").read_text().rpartition(")")[2].split()[0] != "Z"
            ):
                found.append(int(folder.name))
        except OSError:
            continue
    return found


def model_config(name, table):
    """A quick config for any model on the `blobs` table. The CLIP models get planted similarities."""
    config = {"data.name": "table", "model.name": name, "train.epochs": 25, "train.lr": 0.02, "train.batch_size": 64}
    if name in ("label_free", "sparse"):
        features = blobs().filter(like="feature:").to_numpy()
        planted = 0.01 * (features - features.mean(0))
        noise = np.random.default_rng(0).normal(0, 0.02, (len(planted), 2))
        file = table.with_name("similarities.npy")
        np.save(file, np.hstack([0.25 + planted, noise + np.array([0.3, 0.05])]))
        config |= {"model.similarities": str(file), "train.epochs": 60}
    own = {
        "label_free": {"train.optimizer": "sgd", "train.momentum": 0, "train.lr": 0.5, "train.weight_decay": 0},
        "ecbm": {"model.energy_width": 32},
        "cem": {"model.concept_weight": 1, "model.embedding_size": 4},
        "arcbm": {"model.samples": 30, "model.concept_hidden": 8},
        "scbm": {"model.samples": 50},
        "hard": {"model.samples": 20},
        "hybrid": {"model.concept_weight": 1, "model.extra_units": 2},
        "intcem": {"model.concept_weight": 1, "model.embedding_size": 4},
        "mixcem": {"model.concept_weight": 1, "model.embedding_size": 4},
        "probcbm": {"model.embedding_size": 4, "model.class_embedding_size": 8, "model.samples": 5},
    }
    return config | own.get(name, {})


def figures_of(results, run_id):
    """A run's final and per-epoch figures, in a form that compares exactly."""
    return [
        sorted(map(str, table[table.run_id == run_id].itertuples(index=False)))
        for table in (results.metrics, results.history)
    ]


def undisturbed(faulty, arm):
    """The figures of an arm of faulty_study.py when nothing goes wrong, computed in a new process without Ray."""
    code = (
        "import sys, torch, pathlib, support; torch.set_num_threads(1); support.sweep_here(sys.argv[1], sys.argv[2], "
        "'quick', data=pathlib.Path(sys.argv[3]), arms=(sys.argv[4],))"
    )
    calm = faulty.folder / "calm"
    calm.mkdir()
    environment = os.environ | {"FAULTS": str(calm), "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run(
        [sys.executable, "-c", code, faulty.study, calm / "out", faulty.table, arm], check=True, env=environment
    )
    results = analysis.load(calm / "out")
    return figures_of(results, results.runs.run_id[0])


def contents(folder):
    """Every file's bytes, but for the two in which a writer announces itself."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.name not in ("status.json", ".lock"))
    return {file: file.read_bytes() for file in files}


def photo_table(folder, name="photo", comment=b""):
    """`blobs` with a small JPEG for each row in place of its features."""
    frame = blobs(96)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    frame["image"] = [f"images/{name} {row}.jpg" for row in range(len(frame))]
    for row, file in enumerate(frame.image):
        pixels = np.random.default_rng(row).integers(256, size=(12, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / file, comment=comment)
    frame.drop(columns=frame.filter(like="feature:")).to_csv(folder / "photos.csv", index=False)
    return folder / "photos.csv"


class Interrupted(BaseException):
    """Stands for Ctrl-C, or a kill."""


def interrupt_after(runs):
    """For `sweep_here`'s `before_each`."""

    def before_each(schedule):
        if len(schedule.trained) >= runs:
            raise Interrupted

    return before_each
