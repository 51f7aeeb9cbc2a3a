from dataclasses import replace

import pytest

from cbmcore.store.runs import StoredRun
from cbmcore.store.writer import Store
from sweeps import Arm, Study
from sweeps.engine.execution.messages import Outcome
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile
from sweeps.engine.scheduling.eta import estimate_eta
from sweeps.engine.scheduling.forecast import Forecast
from sweeps.engine.scheduling.schedule import Schedule, State

from support import sweep_here

FORECAST = Forecast(
    run_seconds=255,
    sweep_seconds=127.5,
    results_bytes=0,
    checkpoint_bytes=0,
    checkpoint_seconds=0,
    seconds_by_arm={"quick": 1, "slow": 50},
)


@pytest.fixture
def schedule(table, tmp_path):
    arms = [Arm("quick"), Arm("slow", {"train.epochs": 500})]
    study = Study("?", arms, {"data.name": "table", "model.name": "cbm"}, seeds=5)
    return Schedule(Plan(StudyFile("test", study), "quick", Options(data=table), str(tmp_path)), Store(tmp_path))


def finish(schedule, arm, seconds):
    job = next(run.job for run in schedule.runs_in(State.READY) if run.job.labels.arm == arm)
    schedule.start(job)
    schedule.finish(Outcome(replace(StoredRun(job.run_id, "done"), seconds=seconds)))


def test_the_overhead_of_a_quick_arm_says_nothing_of_a_slow_arm(schedule):
    assert str(estimate_eta(schedule, FORECAST, {})) == "ETA 0:02:08 plus evaluation"
    for _ in range(5):
        finish(schedule, "quick", 3)
    assert estimate_eta(schedule, FORECAST, {}).seconds == pytest.approx(5 * (50 + 2) / 2)
    finish(schedule, "slow", 120)
    assert str(estimate_eta(schedule, FORECAST, {})) == "ETA 0:04:00"


def test_runs_that_stop_early_shorten_the_forecast_of_arms_that_have_not_begun(schedule):
    for _ in range(5):
        finish(schedule, "quick", 0.2)
    assert estimate_eta(schedule, FORECAST, {}).seconds == pytest.approx(5 * 10 / 2)


def test_a_finished_run_that_only_lacks_a_metric_is_not_counted_as_a_training(table, tmp_path):
    study = Study("?", [Arm("slow")], {"data.name": "table", "model.name": "cbm", "train.epochs": 1}, seeds=1)
    sweep_here(study, tmp_path, "quick", data=table)
    options = Options(data=table, pinned={"eval.metrics": "cka"})
    schedule = Schedule(Plan(StudyFile("test", study), "quick", options, str(tmp_path)), Store(tmp_path))
    assert len(schedule.runs_in(State.READY)) == 1
    assert str(estimate_eta(schedule, FORECAST, {})) == "ETA 0:00:00 plus evaluation"
