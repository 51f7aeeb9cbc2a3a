"""The `cbmsweep` command. Each subcommand imports what it needs, so that the light ones start at once."""

import gc
import inspect
import io
import sys
from collections.abc import Callable
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo
from typer import Argument, Option

from cbmcore.config.errors import UserError
from cbmcore.config.ranges import Value
from sweeps.engine.planning.options import Options, as_value, assignments, keyword_of
from sweeps.engine.planning.study_files import find_study, shipped_studies
from sweeps.engine.process_state import use_our_analysis

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_METAVARS = {
    "data": "PATH",
    "pinned": "KEY=VALUE",
    "grid": "KEY=A,B,C",
    "run_timeout": "SECONDS",
    "node_timeout": "SECONDS",
}
Split = StrEnum("Split", ["train", "all"])
Trust = StrEnum("Trust", ["weighed", "full"])

Data = Annotated[
    list[Path] | None, Option(metavar="PATH", help="The dataset's folder, your table, or its .yaml description.")
]
DatasetName = Annotated[str, Argument(help="A built-in dataset, or `table` for your own.")]
Pinned = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a config key in every arm that has it.")
]
Results = Annotated[str, Argument(metavar="DIR", help="A results folder or URI.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace a file that cbmsweep didn't write, or that has changed since.")
]
Model = Annotated[Path, Argument(help="A folder written by `cbmsweep export`.")]
InputColumn = Annotated[str | None, Option(help="The table's column of paths or texts. [default: image, or text]")]
Encoding = Annotated[str, Option(help="The text encoding of the table, such as cp1252 or utf-16.")]
OwnCode = Annotated[
    str | None,
    Option("--study", metavar="FILE.py", help="The file that defines your own model, data or metric."),
]


def _is_list(key: str) -> bool:
    from cbmcore.config.section import Mark
    from cbmcore.evaluation.evaluator import EvalConfig
    from cbmcore.training.config import all_section_types, keys_marked

    return key in keys_marked(Mark.LIST, (*all_section_types(), EvalConfig))


def _pinned(texts: list[str] | None) -> dict[str, Value]:
    return {key: as_value(text) for key, text in assignments(texts or [], "--set", _is_list).items()}


def _one(data: list[Path] | None) -> Path | None:
    if data and len(set(data)) > 1:
        raise UserError(
            f"--data is given {len(data)} times. For a table a split, write a description with "
            "`table: {train: FILE, val: FILE, test: FILE}`, and give that."
        )
    return data[0] if data else None


def _version(asked: bool) -> None:
    if asked:
        from cbmcore import __version__

        print(f"cbmsweep {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Sweeps of concept bottleneck models, on a laptop or a Ray cluster."""


def _flag(name: str, info: FieldInfo) -> inspect.Parameter:
    """Describe one option as typer reads it. Typer only parses the text, and `Options` checks it."""
    keyword = keyword_of(name)
    kind: Any = info.annotation
    default = info.default
    if name == "data" or get_origin(kind) in (dict, tuple):
        kind = list[str] | None
        default = None
    elif kind not in (bool, int, float, int | None, float | None):
        kind = str | None
    names = [] if default is True else [f"--{keyword.replace('_', '-')}"]  # Typer then adds a --no- form.
    annotation = Annotated[kind, Option(*names, help=info.description, metavar=_METAVARS.get(name))]
    return inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _with_the_flags_of_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of `Options`, in place of its `**flags`."""
    parameters = [inspect.signature(command).parameters["study"]]
    parameters += [_flag(name, info) for name, info in Options.model_fields.items() if name != "callbacks"]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@app.command()
@_with_the_flags_of_options
def run(
    study: Annotated[str, Argument(help="A name from `cbmsweep list`, or your own FILE.py.")], **flags: Any
) -> None:
    """Run a study, or resume it."""
    axes = assignments(flags["grid"] or [], "--grid", is_list=lambda key: True)
    flags["grid"] = {key: [as_value(text) for text in axis.split(",")] for key, axis in axes.items()}
    flags |= {"data": _one([Path(text) for text in flags["data"] or ()]), "set": _pinned(flags["set"])}
    options = Options.from_keywords(flags)
    gc.disable()  # Torch's import makes many lasting objects. Scanning them, also at exit, takes over a second.
    try:
        file = find_study(study)
        from sweeps.cli.run import sweep
    finally:
        gc.freeze()
        gc.enable()
    exit_status = sweep(file, options).exit_status
    gc.freeze()
    raise typer.Exit(exit_status)


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def report(context: typer.Context) -> None:
    """Write the report of one or more sweeps."""
    from analysis.report.command import main as write_report

    raise typer.Exit(write_report(context.args, "cbmsweep report"))


@app.command("list")
def list_studies() -> None:
    """Show each built-in study, and the tables and plots that it gives."""
    for name, study in shipped_studies().items():
        print(f"{name}\n    {study.question}\n    Yields: {'; '.join(study.artefacts)}")


@app.command()
def status(results: Results) -> None:
    """Show how many runs are done, running, failed and waiting."""
    from sweeps.cli.status import show_status

    show_status(results)


@app.command()
def logs(
    results: Results,
    run_id: Annotated[
        str | None, Option("--run", metavar="ID", help="The run, or the start of its id. [default: list the logs]")
    ] = None,
) -> None:
    """Show what a run printed and warned of, and why it failed if it did."""
    from sweeps.cli.logs import show_logs

    show_logs(results, run_id)


@app.command()
def repeat(
    results: Results,
    run_id: Annotated[str, Option("--run", metavar="ID", help="The run, or the start of its id.")],
    data: Annotated[list[Path] | None, Option(metavar="PATH", help="Where the data is now, if it has moved.")] = None,
    out: Annotated[str, Option(metavar="DIR", help="Where the new run goes.")] = "results/repeat",
    pinned: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a key, such as a path that has moved.")
    ] = None,
    study: OwnCode = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a stored run again. This runs the store's copy of its study's code."""
    from sweeps.cli.repeat import repeat_run

    options = Options(data=_one(data), out=out, pinned=_pinned(pinned), overwrite=overwrite)
    raise typer.Exit(repeat_run(results, run_id, options, study))


@app.command()
def describe(
    dataset: DatasetName = "table",
    data: Data = None,
    pinned: Pinned = None,
    study: OwnCode = None,
    write: Annotated[Path | None, Option(metavar="FILE.yaml", help="Draft a description of your table.")] = None,
    sheet: Annotated[
        Path | None,
        Option(metavar="FILE.png", help="Draw some training images of each class, as the network sees them."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Show a dataset's columns, splits, classes and baselines."""
    from sweeps.cli.inspection import describe_dataset, write_contact_sheet, write_description

    if study:
        find_study(study)
    if write:
        write_description(dataset, _one(data), _pinned(pinned), write, overwrite)
    elif sheet:
        write_contact_sheet(dataset, _one(data), _pinned(pinned), sheet, overwrite)
    else:
        describe_dataset(dataset, _one(data), _pinned(pinned))


@app.command()
def rank(
    dataset: DatasetName = "table",
    data: Data = None,
    out: Annotated[Path | None, Option(metavar="FILE.csv", help="Write it here instead of printing it.")] = None,
    split: Annotated[Split, Option(help="The rows to rank on.")] = Split.train,
    pinned: Pinned = None,
    study: OwnCode = None,
    overwrite: Overwrite = False,
) -> None:
    """Rank a dataset's concepts by mRMR, from its annotations alone."""
    from cbmcore.store.output import Output
    from sweeps.cli.inspection import rank_dataset

    if study:
        find_study(study)
    rank_dataset(
        dataset, _one(data), _pinned(pinned), split.value, out, Output(overwrite, [Path(study)] if study else [])
    )


@app.command()
def evaluate(
    results: Results,
    metric: Annotated[
        list[str] | None, Option(help="A value of eval.metrics. [default: leakage, if nothing else is asked]")
    ] = None,
    policy: Annotated[
        list[str] | None, Option(help="A value of eval.policies, such as oracle or random:group.")
    ] = None,
    test_set: Annotated[
        list[str] | None, Option(metavar="NAME=TABLE", help="A further test set, as in data.test_sets.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="How often a random policy is simulated.")] = 3,
    force: Annotated[
        bool, Option("--force", help="Compute again what is named, or everything, even if it is up to date.")
    ] = False,
    data: Annotated[list[Path] | None, Option(metavar="PATH", help="Where the data is now, if it has moved.")] = None,
    study: OwnCode = None,
) -> None:
    """Add metrics, correction policies or test sets to finished runs, without retraining."""
    from cbmcore.evaluation.evaluator import EvalConfig
    from sweeps.cli.evaluate import evaluate_runs

    file = find_study(study).path if study else None
    metrics = metric or ([] if policy or test_set or force else ["leakage"])
    settings = EvalConfig.parse({"metrics": metrics, "policies": policy, "repeats": repeats})
    evaluate_runs(results, settings, ",".join(test_set or []), force, _one(data), file)


@app.command()
def clean(
    results: Results,
    delete: Annotated[bool, Option("--delete", "--yes", help="Delete them. This can't be undone.")] = False,
) -> None:
    """List the runs that have left their study, with their size."""
    from sweeps.cli.clean import clean as clean_stores

    clean_stores(results, delete)


@app.command()
def export(
    results: Results,
    out: Annotated[Path, Option(metavar="MODEL", help="The folder to write.")],
    budget: Annotated[int | None, Option(help="How many concepts to keep. [default: all]")] = None,
    run_id: Annotated[
        str | None,
        Option("--run", metavar="ID", help="The run to export. [default: the best on validation at that budget]"),
    ] = None,
    target_accuracy: Annotated[
        float, Option(min=0, max=1, help="The accuracy at which `predict` stops asking for checks.")
    ] = 0.9,
    onnx: Annotated[bool, Option("--onnx", help="Also write model.onnx, checked against torch.")] = False,
    trust: Annotated[
        Trust, Option(help="Weigh a person's answers as evidence about the class, or take them as facts.")
    ] = Trust.weighed,
    answers: Annotated[
        Path | None,
        Option(metavar="TABLE", help="New samples with classes and your own people's answers, to fit their weight to."),
    ] = None,
    study: OwnCode = None,
    overwrite: Overwrite = False,
) -> None:
    """Cut a run to a concept budget and write it as safetensors and JSON."""
    from cbmcore.exporting.exporter import TrustMode
    from sweeps.cli.export import export_run

    if study:
        find_study(study)
    mode: TrustMode = "full" if trust == Trust.full else "weighed"
    export_run(results, run_id, budget, target_accuracy, out, overwrite, onnx, mode, answers)


@app.command()
def predict(
    model: Model,
    inputs: Annotated[
        list[str],
        Argument(help="Image files or folders, texts, a .txt file of texts, or a table of paths, texts or features."),
    ],
    correct: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="An expert's value for a concept. A table may have columns correct:NAME."),
    ] = None,
    column: InputColumn = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write a .csv or .parquet table.")] = None,
    all_concepts: Annotated[bool, Option("--all", help="Give every concept, not only the most influential.")] = False,
    as_json: Annotated[bool, Option("--json", help="One JSON object a line.")] = False,
    probabilities: Annotated[bool, Option("--probabilities", help="Give every class's probability.")] = False,
    explain: Annotated[
        bool,
        Option("--explain", help="For one input: the concepts for and against, and the correction that matters most."),
    ] = False,
    maps: Annotated[
        Path | None, Option(metavar="DIR", help="With --explain: save where in the image each concept is seen.")
    ] = None,
    encoding: Encoding = "utf-8-sig",
    study: OwnCode = None,
    overwrite: Overwrite = False,
) -> None:
    """Classify samples with an exported model, and say which concepts to check next."""
    from sweeps.cli import prediction

    if study:
        find_study(study)
    corrections = assignments(correct or [], "--correct")
    wanted = prediction.PredictOptions(
        corrections, column, out, as_json, all_concepts, overwrite, encoding, probabilities, maps
    )
    if maps and not explain:
        raise UserError("--maps goes with --explain, which takes one input.")
    if explain:
        prediction.explain(model, inputs, wanted)
    else:
        raise typer.Exit(prediction.predict(model, inputs, wanted))


@app.command()
def score(
    model: Model,
    data: Annotated[Path, Argument(help="A labelled table or its description, or a built-in dataset's folder.")],
    pinned: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A data.* key that says how to read it.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="Save the scores, each row's prediction and the plots here.")
    ] = None,
    overwrite: Overwrite = False,
    study: OwnCode = None,
) -> None:
    """Score an exported model on new labelled data, beside its own test scores."""
    from sweeps.cli.score import score_model

    if study:
        find_study(study)
    score_model(model, data, _pinned(pinned), out, overwrite)


@app.command()
def serve(
    model: Model,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="A table or a folder of images to go through, the least sure first.")
    ] = None,
    labels: Annotated[Path, Option(metavar="FILE.csv", help="Where the answers on --data are saved.")] = Path(
        "labels.csv"
    ),
    overlap: Annotated[
        float, Option(min=0, max=1, metavar="SHARE", help="The share of the samples that goes to two people.")
    ] = 0.1,
    blind: Annotated[bool, Option("--blind", help="Hide the model's guess until the person has answered.")] = False,
    host: Annotated[
        str, Option(help="Any but a loopback address needs CBMSWEEP_PASSWORD, --certificate and --key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 7860,
    certificate: Annotated[Path | None, Option(metavar="FILE.pem", help="A TLS certificate, to serve HTTPS.")] = None,
    key: Annotated[Path | None, Option(metavar="FILE.pem", help="That certificate's private key.")] = None,
    column: InputColumn = None,
    encoding: Encoding = "utf-8-sig",
    study: OwnCode = None,
    overwrite: Overwrite = False,
) -> None:
    """Open a page on which people correct an exported model's concepts, or label new samples."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise UserError("The page needs an extra. In cbmsweep's folder, run: pip install '.[serve]'")
    from sweeps.serve import server
    from sweeps.serve.labelling import LabellingOptions

    if study:
        find_study(study)
    options = LabellingOptions(data, labels, overlap, column, encoding, overwrite) if data else None
    server.serve(model, server.Address(host, port, certificate, key), options, blind)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' names may have letters that the output's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    use_our_analysis()
    try:
        app(arguments, prog_name="cbmsweep")
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
