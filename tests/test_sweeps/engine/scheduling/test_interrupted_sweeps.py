"""A slip of the hand, a trial run or a hiccup of the network takes no finished run away."""

import pytest
from pyarrow import fs

import analysis
import cbmcore
from cbmcore.store import folder
from cbmcore.store.folder import Folder
from sweeps.engine.scheduling.departures import departure_notes

from support import Interrupted, blobs, contents, fresh_study, interrupt_after, invoke

TYPO = {"train.lr": 0.3}


def reported(project):
    return set(project.results().runs.run_id)


def test_a_sweep_that_is_interrupted_before_a_result_takes_nothing_out(project):
    finished = set(project.run().trained)
    notes = []
    with pytest.raises(Interrupted):
        project.run(pinned=TYPO, before_each=lambda s: notes.extend(departure_notes(s)) or interrupt_after(0)(s))
    assert notes[0].startswith("6 finished run(s) will leave")
    assert notes[1] == "  6: train.lr is 0.3, not 0.03"
    assert reported(project) == finished
    assert "has no result yet" in " ".join(project.results().notices)
    assert "stopped" in invoke("status", project.out)
    assert "Every stored run is in its study" in invoke("clean", project.out, "--delete")
    assert project.run().trained == []
    assert project.results().notices == []


def test_clean_refuses_while_the_study_is_unfinished(project):
    project.run()
    with pytest.raises(Interrupted):
        project.run(pinned=TYPO, before_each=interrupt_after(1))
    before = contents(project.out)
    assert "is unfinished" in invoke("clean", project.out)
    with pytest.raises(cbmcore.UserError, match=r"Nothing was deleted\. The study edited_study is unfinished"):
        invoke("clean", project.out, "--delete")
    assert contents(project.out) == before


def test_a_sweep_whose_runs_all_diverge_displaces_nothing_and_clean_leaves_something(project):
    project.edit('"train.epochs": 3', '"train.epochs": 3, "model.extra_loss": "penalty"')
    project.edit("0.0 * state", "float('nan') * state")
    project.run(seeds=1)
    project.run(seeds=1, pinned=TYPO)
    with pytest.raises(cbmcore.UserError, match="would be left without a result"):
        invoke("clean", project.out, "--delete")
    finished = set(project.run(seeds=1, pinned={"model.extra_loss": ""}).trained)
    project.run(seeds=1, pinned={"train.lr": 0.2})
    assert reported(project) == finished


def test_the_next_clean_finishes_one_that_was_killed(project, monkeypatch):
    (old,) = project.run(arms=("a",), seeds=1).trained
    project.run(arms=("a",), seeds=1, pinned=TYPO)
    mine = project.out / "weights/mine.safetensors"
    mine.write_text("mine")
    with monkeypatch.context() as patch:
        delete = Folder.delete
        patch.setattr(Folder, "delete", lambda self, name: interrupt(name) or delete(self, name))
        with pytest.raises(Interrupted):
            invoke("clean", project.out, "--delete")
    assert [file.parent.name for file in project.out.glob(f"*/{old}.*")] == ["weights"]
    assert "Deleted 1 run(s)" in invoke("clean", project.out, "--delete")
    assert not list(project.out.glob(f"*/{old}.*"))
    assert mine.exists()


def interrupt(name):
    if name.startswith("weights"):
        raise Interrupted


@pytest.fixture
def with_presets(project):
    project.edit("import Arm,", "import Arm, ByPreset,")
    project.edit('"train.epochs": 3', '"train.epochs": ByPreset(1, 2, 3)')
    return project


def test_other_arms_keep_their_preset(with_presets):
    with_presets.run(preset="paper", seeds=1)
    schedule = with_presets.run(preset="quick", arms=("a",), seeds=1)
    assert departure_notes(schedule)[1:] == ["  1: the preset is quick, not paper"]
    runs = with_presets.results().runs
    assert dict(zip(runs.arm, runs["train.epochs"], strict=True)) == {"a": 2, "b": 3}


def test_a_smoke_test_goes_beside_real_results(with_presets):
    finished = set(with_presets.run(preset="paper", seeds=1).trained)
    smoke = fresh_study(with_presets.file).study.run(
        data=with_presets.table, out=with_presets.out, preset="smoke", arm="a", seeds=1
    )
    assert smoke.runs.preset.tolist() == ["smoke"]
    assert len(analysis.load(with_presets.out / "smoke").runs) == 1
    assert reported(with_presets) == finished
    assert with_presets.results().notices == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda project: project.edit('Arm("a"), ', ""), "the arm a is no longer in the study"),
        (lambda project: blobs(240, seed=1).to_csv(project.table, index=False), "the data"),
        (lambda project: project.edit("0.0 * state", "0.5 * state"), "your own code has changed"),
    ],
)
def test_the_start_says_why_runs_leave(change, reason, project):
    project.edit('"train.epochs": 3', '"train.epochs": 1, "model.extra_loss": "penalty"')
    project.run(seeds=1)
    change(project)
    fresh_study(project.file)
    arguments = "--data", project.table, "--out", project.out, "--preset", "smoke", "--seeds", 1, "--dry-run"
    assert reason in invoke("run", project.file, *arguments)


class Flaky(fs.LocalFileSystem):
    failures, victim = 0, ""

    def open_input_stream(self, path, **keywords):
        if Flaky.victim in path and Flaky.failures:
            Flaky.failures -= 1
            raise TimeoutError("timed out")
        return super().open_input_stream(path, **keywords)


@pytest.mark.parametrize("victim", ["/runs/", "/plan/", "/metrics/"])
def test_a_read_that_fails_is_retried_and_then_raised(victim, project, monkeypatch):
    project.run(seeds=1)
    monkeypatch.setattr(fs, "LocalFileSystem", Flaky)
    monkeypatch.setattr(folder, "_SECONDS_BEFORE_RETRIES", (0, 0))
    monkeypatch.setattr(Flaky, "victim", victim)
    monkeypatch.setattr(Flaky, "failures", 2)
    assert project.run(seeds=1).trained == []
    assert Flaky.failures == 0
    before, Flaky.failures = contents(project.out), 100
    for command in (lambda: project.run(seeds=1), project.results):
        with pytest.raises(analysis.ResultsError, match="can't be read: timed out"):
            command()
    assert contents(project.out) == before


def test_a_damaged_run_is_set_aside_whole(project):
    first, _ = project.run(seeds=1).trained
    weights = (project.out / f"weights/{first}.safetensors").read_bytes()
    (project.out / f"metrics/{first}.parquet").write_text("damaged")
    assert project.run(seeds=1).trained == [first]
    aside = {file.parent.name: file.read_bytes() for file in project.out.glob("damaged/*/*")}
    assert (aside["metrics"], aside["weights"]) == (b"damaged", weights)
    assert "runs" in aside


def test_a_refused_evaluate_changes_nothing_and_moved_data_is_found(project):
    project.run(seeds=1)
    project.table = project.table.rename(project.table.with_name("moved.csv"))
    before = contents(project.out)
    with pytest.raises(cbmcore.UserError, match="does not exist"):
        project.command("evaluate", project.out, "--metric", "ois")
    assert contents(project.out) == before

    assert project.run(seeds=1).trained == []
    assert "2 run(s) evaluated" in project.command("evaluate", project.out, "--metric", "cka")
    assert "ois" not in set(project.results().metrics.metric)
    assert len(cbmcore.open_run(project.out, project.results().runs.run_id[0]).dataset) == 240
