"""`STUDY.run` from a script and from a notebook, on real Ray."""

import os
import subprocess
import sys

import nbclient
import nbformat
import pytest

import analysis
from cbmcore import UserError
from sweeps import Arm, Study
from sweeps.engine.planning.closure import Closure
from sweeps.engine.planning.source_text import LocalModules
from sweeps.engine.planning.study_files import _is_study_file

from support import cli

MODEL = """
import torch
from cbmcore import ConceptModel, ModelConfig, register_metric, register_model
from sweeps import Arm, Study

SCALE = 1.0

class OwnConfig(ModelConfig):
    concept_weight: float = 1.0

@register_model("own")
class Own(ConceptModel):
    Config = OwnConfig

    def __init__(self, config, problem):
        super().__init__(config, problem)
        self.encoder = torch.nn.Linear(problem.features, self.columns.width)
        self.classifier = torch.nn.Linear(self.columns.width, self.outputs)

    def encode(self, features):
        return SCALE * self.encoder(features)

    def predict(self, state, correction=None, level=None):
        return self.classifier(state)

    def loss_terms(self, state, batch, step):
        concept = self.config.concept_weight * self.columns.loss(state, batch.concepts, batch.known)
        return {"task": self.task_loss(self.predict(state), batch.target), "concept": concept}

@register_metric("scale")
def scale(seen, observe):
    return {"scale": SCALE}

STUDY = Study(
    "?", [Arm("own", {"model.name": "own", "train.epochs": 2})], {"data.name": "table", "eval.metrics": "scale"}
)
"""
SCRIPT = """
import logging, os, signal, sys, warnings

def state():
    root = logging.getLogger()
    logs = root.level, list(root.handlers), logging.getLogRecordFactory()
    hooks = sys.excepthook, signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    return dict(os.environ), logs, list(warnings.filters), list(sys.path), hooks, torch.get_rng_state().tolist()

before = state()
first = STUDY.run(data=sys.argv[1], preset="quick", seeds=1, set={"train.head_lr": 0.1})
assert state() == before
second = STUDY.run(data=sys.argv[1], preset="quick", seeds=2, set={"train.head_lr": 0.1})
assert state() == before
assert len(second.runs) == 2 and first.runs.finished[0] in set(second.runs.finished)
"""


@pytest.mark.slow
def test_a_script_runs_its_own_model_twice_and_is_left_as_it_was(table, tmp_path):
    (tmp_path / "mrmr").mkdir()  # It has the name of the default order.
    (tmp_path / "my_script.py").write_text(MODEL + SCRIPT)
    done = subprocess.run([sys.executable, "my_script.py", table], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Warning: train.head_lr has no effect on own" in done.stdout
    runs = analysis.load(tmp_path / "results/my_script").runs
    assert runs[["status", "model.order"]].to_numpy().tolist() == [["done", "mrmr"]] * 2
    assert runs.command[0].startswith("STUDY.run(preset='quick', arm='own'")


UNNAMED_LOSS = """
import cbmcore

@cbmcore.register_loss("nudge")
def nudge(model, state, batch):
    return 0.1 * state.square().mean()

class OwnConfig(ModelConfig):
    extra_loss: str = "nudge"
"""


@pytest.mark.slow
def test_workers_get_a_definition_that_the_study_does_not_name_and_a_users_analysis_py_shadows_nothing(table, tmp_path):
    script = MODEL.replace("\nclass OwnConfig(ModelConfig):\n", UNNAMED_LOSS)
    script += f"assert 'nudge' not in repr(STUDY)\nSTUDY.run(data={str(table)!r}, preset='smoke', seeds=1)"
    (tmp_path / "my_script.py").write_text(script)
    (tmp_path / "analysis.py").write_text("raise SystemExit('The script of the user ran.')")

    done = subprocess.run([sys.executable, "my_script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "1 done, 0 failed" in done.stdout
    assert "nudge_loss" in set(analysis.load(tmp_path / "results/my_script").history.metric)

    assert "Wrote" in cli("report", "results/my_script", cwd=tmp_path)
    assert (tmp_path / "results/my_script/report/index.html").exists()


@pytest.mark.slow
def test_a_notebooks_cells_define_the_study_and_an_edit_outdates_its_runs(table, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    run = f"results = STUDY.run(data={str(table)!r}, preset='smoke', seeds=1)"
    show = "print(results.runs.finished.item(), results.metrics.query('metric == \"scale\"').value.item())"
    cells = [MODEL, run, show, "# Only a comment.\n" + MODEL, run, show, "SCALE = 2.0", run, show]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="python3", timeout=300)
    first, again, edited = (notebook.cells[i].outputs[0].text.split() for i in (2, 5, 8))
    assert first == again
    assert (first[1], edited[1]) == ("1.0", "2.0")
    assert edited[0] != first[0]
    assert [output for output in notebook.cells[1].outputs if output.output_type != "stream"] == []
    assert "1 done, 0 failed" in "".join(output.text for output in notebook.cells[1].outputs)
    assert len(analysis.load(tmp_path / "results/notebook", all_runs=True).runs) == 2


def test_a_study_file_has_the_same_runs_from_python_as_from_the_command_line(table, tmp_path):
    guarded = f"if __name__ == '__main__':\n    results = STUDY.run(data={str(table)!r}, preset='smoke', seeds=1)\n"
    (tmp_path / "own_study.py").write_text(MODEL + guarded)
    subprocess.run([sys.executable, "own_study.py"], cwd=tmp_path, check=True, capture_output=True)
    flags = ["--data", table, "--preset", "smoke", "--seeds", 1, "--dry-run"]
    assert "1 done, 0 failed, 0 running, 0 waiting" in cli("run", "own_study.py", *flags, cwd=tmp_path)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("", True),
        ("if __name__ == '__main__':\n    results = STUDY.run()\n    print(results)", True),
        ("STUDY.run()", False),
        ("if __name__ == '__main__':\n    SCALE = 3\n    STUDY.run()", False),
        ("if __name__ == '__main__':\n    Own.noise = 3\n    STUDY.run()", False),
    ],
)
def test_workers_import_a_file_only_if_that_gives_them_everything(ending, expected, tmp_path):
    (tmp_path / "study.py").write_text(MODEL + ending)
    assert _is_study_file(tmp_path / "study.py") == expected


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("import torch", "# A comment.\n\nimport torch\nunrelated = 5", False),
        ('"train.epochs": 2', '"train.epochs": 3', False),
        ("SCALE = 1.0", "SCALE = 1.5", True),
        ("SCALE = 1.0", "SCALE = torch.ones(8)", True),
        ("concept_weight: float = 1.0", "concept_weight: float = 2.0", True),
        ("self.classifier(state)", "self.classifier(state.tanh())", True),
    ],
)
def test_the_key_of_a_model_without_a_file(old, new, changes, tmp_path):
    def described(code):
        cell = {"__name__": "__main__"}
        exec(code, cell)
        return Closure(cell["Own"], LocalModules(tmp_path)).describe(cell["Own"])

    assert (described(MODEL) != described(MODEL.replace(old, new))) == changes


def test_mistaken_keywords_are_named_and_a_dry_run_writes_nothing(table, tmp_path):
    study = Study("?", [Arm("cbm")], {"data.name": "table", "model.name": "cbm"})
    with pytest.raises(UserError, match="should be 'smoke', 'quick', 'paper' or 'staged'"):
        study.run(preset="quik")
    with pytest.raises(UserError, match="seeds=0: Input should be greater than or equal to 1"):
        study.run(seeds=0)
    with pytest.raises(UserError, match="Did you mean 'sampler'"):
        study.run(sampeler="tpe")
    assert study.run(data=table, out=tmp_path / "out", dry_run=True).runs.empty
    assert not list(tmp_path.iterdir())
