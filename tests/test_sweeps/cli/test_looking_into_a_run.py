"""Logs, a divergence's cause, `--debug`, and `repeat`."""

import re
import shlex
import shutil
import sys
from html import unescape

import pytest

import analysis
from analysis.report import command as report
from cbmcore import UserError
from cbmcore.store.writer import Store
from sweeps.cli import repeat
from sweeps.cli.summary import SweepResult
from sweeps.engine.execution.run_log import KEPT_CHARACTERS

from support import fresh_study, invoke, sweep_here

PENALTY = "    return 0.0 * state.square().mean()"


def with_penalty(project, *lines):
    counting = ["model.calls = getattr(model, 'calls', 0) + 1", *lines]
    project.edit(PENALTY, "".join(f"    {line}\n" for line in counting) + PENALTY)
    project.edit('Arm("a")', 'Arm("a", {"model.extra_loss": "penalty", "train.batch_size": 50})')


def test_each_run_has_its_own_log_of_bounded_size(project):
    with_penalty(project, "print(f'call {model.calls}', 'x' * 40_000)", "__import__('warnings').warn('look out')")
    project.run(seeds=2)
    runs = project.results().runs.groupby("arm").run_id.apply(list)
    for run_id in runs["a"]:
        log = invoke("logs", project.out, "--run", run_id[:6])
        assert re.findall(r"call \d+", log) == ["call 1", "call 2", "call 9"]
        assert "UserWarning: look out" in log
        assert len(log) < KEPT_CHARACTERS + 100
    assert "printed nothing" in invoke("logs", project.out, "--run", runs["b"][0])
    assert sorted(re.findall(r"\b[0-9a-f]{16}\b", invoke("logs", project.out))) == sorted(runs["a"])
    with pytest.raises(UserError, match="Unknown run"):
        invoke("logs", project.out, "--run", "zz")


@pytest.mark.parametrize(
    ("term", "words"),
    [
        ("state.sum() * float('inf')", r"The loss term 'penalty' was -?inf at step 2 of 3 in epoch 2\."),
        ("(0 * state.sum()).abs().sqrt()", r"The gradient of model\.\S+ wasn't finite at step 2 of 3 in epoch 2\."),
    ],
)
def test_a_divergence_names_its_step_and_its_cause_and_keeps_its_history(term, words, project):
    with_penalty(project, "if model.calls == 5:", f"    return {term}")
    project.run(seeds=1, arms=("a",))
    results = project.results()
    assert re.fullmatch(words, results.runs.error[0])
    assert results.history.query("metric == 'loss'").epoch.tolist() == [1, 2]
    assert re.search(words, invoke("logs", project.out, "--run", results.runs.run_id[0]))
    assert report.main([str(project.out)]) == 0


def test_debug_reaches_a_breakpoint_in_the_run_that_went_wrong_and_stores_nothing(project, monkeypatch):
    with_penalty(project, "breakpoint()", "return state.sum() * float('nan')")
    project.edit("arms=[", 'arms=[Arm("sound"), ')
    fresh_study(project.file)
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(True))
    flags = ["--data", project.table, "--out", project.out, "--preset", "smoke", "--debug"]
    assert re.search(r"of sound.*epoch 3/3, loss [\d.]+, validation score", invoke("run", project.file, *flags), re.S)
    assert not project.out.exists()
    project.run()
    stops.clear()
    assert "The run is diverged" in invoke("run", project.file, *flags)
    assert len(stops) == 3


def test_the_reports_command_repeats_a_run_from_the_stores_own_copy(project, tmp_path, monkeypatch):
    def sweep(file, options):
        flags = {name: value for name, value in vars(options).items() if name not in ("out", "preset")}
        sweep_here(file, options.out, **flags)
        return SweepResult(Store(options.out), file.name, 0)

    (tmp_path / "its_helper.py").write_text("WEIGHT = 0.3")
    (tmp_path / "order.txt").write_text("\n".join(f"{'ab'[j // 4]}::c{j}" for j in range(8)))
    with_penalty(project, "from its_helper import WEIGHT", "return WEIGHT * state.square().mean()")
    project.edit('{"model.dropout": 0.1}', f'{{"train.start_from": "#a", "model.order": "{tmp_path}/order.txt"}}')
    project.edit('"train.batch_size": 50', f'"model.order": "{tmp_path}/order.txt"')
    project.run(seeds=1)
    sent = shutil.move(project.out, tmp_path / "sent")
    for name in ("edited_study", "its_helper", "order"):
        next(tmp_path.glob(f"{name}.*")).unlink()
        sys.modules.pop(name, None)
    monkeypatch.setattr(repeat, "sweep", sweep)
    monkeypatch.chdir(sent)
    report.main(["."])
    page = (sent / "report/index.html").read_text()
    assert str(tmp_path) not in page
    commands = re.findall(r"<code>cbmsweep (repeat .*?)</code>", page)
    for command in commands:
        assert "another id" not in invoke(*shlex.split(unescape(command)))
        sys.modules.pop("edited_study")
    original, again = (analysis.load(folder).runs.set_index("run_id") for folder in (".", "results/repeat"))
    assert len(commands) == 2
    assert again.objective.to_dict() == original.objective.to_dict()
    assert "\ntorch==" in next(sent.glob("studies/*/requirements.txt")).read_text()

    project.table.unlink()
    with pytest.raises(UserError, match="Give your copy of it with --data"):
        invoke(*shlex.split(commands[0]))
