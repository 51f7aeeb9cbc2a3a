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


def test_quick_runs_of_one_arm_say_nothing_of_a_slow_arm(table, tmp_path):
    arms = [Arm("quick"), Arm("slow", {"train.epochs": 500})]
    study = Study("?", arms, {"data.name": "table", "model.name": "cbm"}, seeds=5)
    schedule = Schedule(Plan(StudyFile("test", study), "quick", Options(data=table), str(tmp_path)), Store(tmp_path))
    forecast = Forecast(
        run_seconds=255,
        sweep_seconds=127.5,
        results_bytes=0,
        checkpoint_bytes=0,
        checkpoint_seconds=0,
        seconds_by_arm={"quick": 1, "slow": 50},
    )

    def finish(arm, seconds):
        job = next(run.job for run in schedule.runs_in(State.READY) if run.job.labels.arm == arm)
        schedule.start(job)
        schedule.finish(Outcome(replace(StoredRun(job.run_id, "done"), seconds=seconds)))

    assert str(estimate_eta(schedule, forecast, {})) == "ETA at least 0:02:08"
    for _ in range(5):
        finish("quick", 3)
    assert estimate_eta(schedule, forecast, {}).seconds == pytest.approx(5 * (50 + 2) / 2)
    finish("slow", 120)
    assert str(estimate_eta(schedule, forecast, {})) == "ETA 0:04:00"
