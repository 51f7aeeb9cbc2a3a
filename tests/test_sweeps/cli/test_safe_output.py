"""We replace only what we wrote, and never an input."""

import ast
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import typer

import analysis
import cbmcore
from analysis.report import command as report
from analysis.report import page
from cbmcore import Predictor, UserError
from cbmcore.store.folder import Folder
from sweeps import Arm, Study
from sweeps.cli.app import app

from support import ROOT, Interrupted, contents, invoke, sweep_here

BASE = {"data.name": "table", "model.name": "matryoshka", "train.epochs": 2, "eval.policies": "", "eval.metrics": ""}


@pytest.fixture(scope="module")
def swept(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("swept")
    sweep_here(Study("?", [Arm("a")], BASE, seeds=1), out, data=table)
    return out


@pytest.fixture
def here(table, swept, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(table, "t.csv")
    Path("d.yaml").write_text("{table: t.csv, target: label}")
    cbmcore.export(shutil.copytree(swept, "results"), "model")
    return tmp_path


def refused(pattern, *arguments):
    before = contents(Path.cwd())
    with pytest.raises(UserError, match=pattern):
        invoke(*arguments)
    assert contents(Path.cwd()) == before


@pytest.mark.parametrize(
    "command", [("rank", "--data", "t.csv"), ("rank", "--data", "d.yaml"), ("predict", "model", "./t.csv")]
)
def test_an_input_is_never_replaced_however_it_is_spelt(command, here):
    os.symlink("t.csv", "soft.csv")
    os.link("t.csv", "hard.csv")
    for out in ("t.csv", here / "t.csv", "results/../t.csv", "soft.csv", "hard.csv"):
        refused("is an input of this command", *command, "--out", out, "--overwrite")


WRITERS = {
    "rank": (("rank", "--data", "t.csv", "--out", "o.csv"), "o.csv"),
    "predict": (("predict", "model", "t.csv", "--out", "o.parquet"), "o.parquet"),
    "describe": (("describe", "--data", "t.csv", "--write", "o.yaml"), "o.yaml"),
    "export": (("export", "results", "--out", "o"), "o/model.safetensors"),
}


@pytest.mark.parametrize(("command", "file"), WRITERS.values(), ids=WRITERS)
def test_only_our_own_unchanged_file_is_replaced_unasked(command, file, here):
    file = here / file
    file.parent.mkdir(exist_ok=True)
    file.write_text("mine")
    refused(f"{file.name}.*--overwrite", *command)
    invoke(*command, "--overwrite")
    invoke(*command)
    file.write_bytes(file.read_bytes() + b" edited")
    refused("has changed since", *command)


def test_the_python_functions_follow_the_same_rule(here):
    table = analysis.load("results").table()
    for write, file in [(table.to_latex, "a.tex"), (table.to_markdown, "a.md")]:
        Path(file).write_text("mine")
        with pytest.raises(UserError, match="overwrite=True"):
            write(file)
        assert write(file, overwrite=True) == write(file) == Path(file).read_text()
    Path("model/model.json").write_text("{}")
    Path("model/notes.json").write_text("mine")
    with pytest.raises(UserError, match=r"model\.json"):
        cbmcore.export("results", "model")
    assert Predictor(cbmcore.export("results", "model", overwrite=True)).concept_names
    assert Path("model/notes.json").read_text() == "mine"


@pytest.mark.parametrize("method", ["rename", "replace"])
@pytest.mark.parametrize("calls", [0, 1])
def test_a_killed_export_leaves_the_old_model_or_the_new_one(method, calls, here, monkeypatch):
    moves, move = iter(range(calls)), getattr(Path, method)

    def dying(self, target):
        if next(moves, None) is None:
            raise Interrupted
        return move(self, target)

    with monkeypatch.context() as patch, suppress(Interrupted):
        patch.setattr(Path, method, dying)
        cbmcore.export("results", "model", budget=4)
    assert len(Predictor("model").concept_names) == (8 if (method, calls) == ("rename", 0) else 4)
    assert len(Predictor(cbmcore.export("results", "model", budget=2)).concept_names) == 2
    assert sorted(os.listdir("model")) == ["MODEL_CARD.md", "model.json", "model.safetensors"]


def test_a_report_replaces_only_its_own_unchanged_files(here, table, capsys, monkeypatch):
    monkeypatch.setattr("analysis.artefacts._CHAPTERS", {})

    def refusal(*arguments):
        before = contents(here)
        assert report.main(list(arguments)) == 2
        assert contents(here) == before
        return capsys.readouterr().err

    Path("site").mkdir()
    Path("site/index.html").write_text("mine")
    assert "site/index.html" in refusal("results", "--out", "site")
    assert report.main(["results"]) == report.main(["results"]) == 0

    sweep_here(Study("?", [Arm("a")], BASE, seeds=1, name="other"), "other", data=table)
    assert "holds the report of test" in refusal("other", "--out", "results/report")
    edited = Path("results/report/test/runs.csv")
    edited.write_text("edited")
    assert "runs.csv" in refusal("results")
    assert report.main(["other", "--out", "results/report", "--overwrite"]) == 0
    assert not edited.exists()


def test_a_killed_report_and_one_of_an_earlier_release_are_replaced(here, monkeypatch):
    def write(text):
        page.Output().write_report(Folder("report"), {"test/runs.csv": text, "index.html": text}, ["test"])

    write(b"first")
    with monkeypatch.context() as patch:
        real = Folder.write
        patch.setattr(
            Folder, "write", lambda self, name, data: real(self, name, data) if name != "index.html" else die()
        )
        with pytest.raises(Interrupted):
            write(b"second")
    write(b"third")
    Path("report/.files.json").write_text(json.dumps(["test/runs.csv", "index.html"]))
    write(b"fourth")
    Path("report/.files.json").write_text(json.dumps(["test/runs.csv", "index.html"]))
    os.utime("report/index.html", (2e9, 2e9))
    with pytest.raises(UserError, match=r"index\.html"):
        write(b"fifth")


def die():
    raise Interrupted


def test_a_sweep_leaves_someone_elses_status_file_alone(here):
    Path("mine").mkdir()
    Path("mine/status.json").write_text('{"mine": 1}')
    refused(
        r"status\.json wasn't written by cbmsweep.*--overwrite", "run", "custom", "--data", "t.csv", "--out", "mine"
    )
    assert os.listdir("mine") == ["status.json"]
    assert Path("mine/status.json").read_text() == '{"mine": 1}'


# Each of these writes only to the cache, to a temporary folder, or through `Folder` to a store.
OWN_GROUND = {
    "cbmcore/store/output.py", "cbmcore/store/folder.py", "cbmcore/runtime/cache.py", "cbmcore/runtime/keyed_rows.py",
    "cbmcore/data/sources/download.py", "sweeps/engine/cluster.py", "sweeps/engine/ray/shipping.py",
    "sweeps/cli/dashboards.py", "sweeps/cli/rehearse.py",
    "cbmcore/data/tables/structured.py", "sweeps/serve/visitors.py",
}  # fmt: skip
WRITING = {
    "write_text",
    "write_bytes",
    "save_file",
    "unlink",
    "rmtree",
    "copyfile",
    "copytree",
    "touch",
    "unpack_archive",
}
WRITING_IF_GIVEN_A_PATH = {"save", "savefig", "to_parquet", "to_csv", "to_excel"}


def writes(call):
    name, first = (
        getattr(call.func, "attr", getattr(call.func, "id", "")),
        ast.unparse(call.args[0]) if call.args else "",
    )
    modes = [argument.value for argument in call.args if isinstance(argument, ast.Constant)]
    if name == "open":
        return any(set(str(mode)) & set("wax") and len(str(mode)) < 4 for mode in modes)
    is_to_memory = (
        not first
        or "BytesIO" in first
        or first in ("*arguments", "tensors", "plain", "buffer")
        or "formats." in ast.unparse(call)
    )
    return name in WRITING or (
        name in WRITING_IF_GIVEN_A_PATH and isinstance(call.func, ast.Attribute) and not is_to_memory
    )


def test_no_command_writes_past_the_writer():
    files = [file for package in ("cbmcore", "sweeps", "analysis") for file in ROOT.glob(f"{package}/**/*.py")]
    calls = {
        file: [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)] for file in files
    }
    writing = {file.relative_to(ROOT).as_posix() for file in files if any(map(writes, calls[file]))}
    assert writing - OWN_GROUND == set()

    flags = {
        name: {flag for p in command.params for flag in p.opts}
        for name, command in typer.main.get_command(app).commands.items()
    }
    with_output = {name for name in flags if flags[name] & {"--out", "--write"}}
    assert with_output == {*WRITERS, "score", "run", "repeat"}  # `score` writes a folder, and the last two a store.
    assert all("--overwrite" in flags[name] for name in with_output)
