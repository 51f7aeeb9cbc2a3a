import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from support import CBMSWEEP, processes_of


class Faulty:
    """Runs faulty_study.py through the command line, as a user's own study."""

    def __init__(self, folder, table):
        self.folder, self.table, self.out = folder, table, folder / "out"
        self.study = shutil.copy(Path(__file__).with_name("faulty_study.py"), folder)
        self.sessions = []

    def arguments(self, arms, *flags, out=None):
        chosen = [word for arm in arms for word in ("--arm", arm)]
        common = ["--data", self.table, "--preset", "quick", "--checkpoint-seconds", 0, "--out", out or self.out]
        return list(map(str, ["run", self.study, *common, *chosen, *flags]))

    def start(self, arms, *flags, out=None, prelude="", **options):
        # Under nohup or in a background job, pytest ignores SIGINT or SIGHUP, and so would this process.
        as_on_a_terminal = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        as_on_a_terminal += "signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        command = [*CBMSWEEP[:2], as_on_a_terminal + prelude + CBMSWEEP[2], *self.arguments(arms, *flags, out=out)]
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True, **options
        )
        self.sessions.append(process.pid)
        return process

    def arm(self, *faults):
        for fault in faults:
            (self.folder / fault).touch()

    def hanging(self):
        """How many live processes have reached the `hang` fault."""
        live = {pid for session in self.sessions for pid in processes_of(session)}
        return sum(int(file.name.partition("-")[2]) in live for file in self.folder.glob("hanging-*"))

    def steps(self, fault):
        return (self.folder / f"steps-{fault}").stat().st_size


@pytest.fixture
def faulty(tmp_path, table, monkeypatch):
    monkeypatch.setenv("FAULTS", str(tmp_path))
    runner = Faulty(tmp_path, table)
    yield runner
    for process in (process for session in runner.sessions for process in processes_of(session)):
        with suppress(OSError):
            os.kill(process, signal.SIGKILL)
