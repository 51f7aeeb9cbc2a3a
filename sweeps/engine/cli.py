"""The `cbmsweep` command. Each subcommand imports what it needs, so that the light ones start at once."""

import gc
import io
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cbmcore.base.errors import UserError
from cbmcore.base.ranges import Value
from sweeps.engine.planning.options import LIST_KEYS, Options, as_value, assignments
from sweeps.engine.planning.study_files import find_study, shipped_studies

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Preset = StrEnum("Preset", ["smoke", "quick", "paper"])
Keep = StrEnum("Keep", ["replicates", "all", "none"])
Sampler = StrEnum("Sampler", ["tpe", "random"])
Logger = StrEnum("Logger", ["mlflow", "wandb"])
Split = StrEnum("Split", ["train", "all"])

Data = Annotated[
    list[Path] | None, Option(metavar="PATH", help="The dataset's folder, your table, or its .yaml description.")
]
DatasetName = Annotated[str, Argument(help="A built-in dataset, or `table` for your own.")]
Pinned = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a config key in every arm that has it.")
]
Results = Annotated[str, Argument(metavar="DIR", help="A results folder or URI.")]
OwnCode = Annotated[
    str | None,
    Option("--study", metavar="FILE.py", help="The file that defines your own model, data or metric."),
]


def _pinned(texts: list[str] | None) -> dict[str, Value]:
    return {key: as_value(text) for key, text in assignments(texts or [], "--set", joined=LIST_KEYS).items()}


def _one(data: list[Path] | None) -> Path | None:
    if data and len(set(data)) > 1:
        raise UserError(
            f"--data is given {len(data)} times. For a table a split, write a description with "
            "`table: {train: FILE, val: FILE, test: FILE}`, and give that."
        )
    return data[0] if data else None


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"cbmsweep {version('cbmsweep')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Sweeps of concept bottleneck models, on a laptop or a Ray cluster."""


@app.command()
def run(
    study: Annotated[str, Argument(help="A name from `cbmsweep list`, or your own FILE.py.")],
    data: Data = None,
    out: Annotated[str | None, Option(help="A folder, or an S3 or GCS URI. [default: results/STUDY]")] = None,
    preset: Annotated[
        Preset | None, Option(help="The study's size: smoke, quick or paper. [default: paper with GPUs, else quick]")
    ] = None,
    seeds: Annotated[
        int | None, Option(min=1, max=10_000, help="How many seeds each reported config is trained with.")
    ] = None,
    first_seed: Annotated[int, Option(min=0, help="The first replicate's seed.")] = 0,
    samples: Annotated[int | None, Option(min=1, help="How many configs each search tries.")] = None,
    pinned: Pinned = None,
    grid: Annotated[
        list[str] | None, Option(metavar="KEY=A,B,C", help="Train and report each of these values of a key.")
    ] = None,
    arm: Annotated[
        list[str] | None, Option(help="Run only this arm of the study; in the benchmark, also a task or a model.")
    ] = None,
    objective: Annotated[
        list[str] | None, Option(help="A validation metric to search on; twice for a Pareto front.")
    ] = None,
    sampler: Annotated[Sampler, Option(help="How a search proposes configs: tpe or random.")] = Sampler.tpe,
    prune: Annotated[bool, Option(help="Stop poor search trials early.")] = True,
    workers: Annotated[
        int, Option(min=0, help="Share each run between this many Ray Train workers.", show_default=False)
    ] = 0,
    cpus: Annotated[int, Option(min=1, help="CPUs per run, or per Ray Train worker.")] = 1,
    runs_per_gpu: Annotated[int, Option(min=1, max=100, help="How many small runs share a GPU.")] = 4,
    address: Annotated[str | None, Option(help="HOST:PORT of a Ray head, or `local` to ignore a running one.")] = None,
    dashboard: Annotated[
        bool, Option("--dashboard", help="Start Ray's dashboard and write TensorBoard's files.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and stop.")] = False,
    rehearse: Annotated[
        bool, Option("--rehearse", help="Try every shape of config for a few steps, up to the report. Store nothing.")
    ] = False,
    retry: Annotated[bool, Option("--retry", help="Run failed runs again.")] = False,
    redo_outdated: Annotated[
        bool, Option("--redo-outdated", help="Train again the runs that a correction to cbmsweep has outdated.")
    ] = False,
    keep: Annotated[Keep, Option(help="Whose final weights to keep: replicates, all or none.")] = Keep.replicates,
    checkpoint_seconds: Annotated[
        float | None, Option(min=0, help="Seconds between a run's checkpoints. [default: 60 or more, by their size]")
    ] = None,
    max_hours: Annotated[float | None, Option(help="Stop after this long. The sweep can be resumed.")] = None,
    max_failures: Annotated[int, Option(min=0, help="Stop after this many failed runs in a row; 0 never stops.")] = 5,
    run_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Fail a run that makes no progress for this long.")
    ] = None,
    node_timeout: Annotated[
        float, Option(metavar="SECONDS", help="Give up if the cluster has no node for any run for this long.")
    ] = 1200,
    cluster_gpus: Annotated[
        int | None, Option(min=0, help="The GPUs that an autoscaling cluster can reach, as on Kubernetes.")
    ] = None,
    cluster_cpus: Annotated[
        int | None, Option(min=1, help="The CPUs that such a cluster can reach. [default: enough for its GPUs]")
    ] = None,
    log: Annotated[list[Logger] | None, Option(help="Also log every run to mlflow or wandb.")] = None,
) -> None:
    """Run a study, or resume it."""
    axes = assignments(grid or [], "--grid", joined=[text.partition("=")[0].strip() for text in grid or []])
    options = Options(
        data=_one(data),
        out=out,
        preset=preset.value if preset else None,
        seeds=seeds,
        first_seed=first_seed,
        samples=samples,
        pinned=_pinned(pinned),
        grid={key: [as_value(text) for text in axis.split(",")] for key, axis in axes.items()},
        arms=tuple(arm or ()),
        objective=tuple(objective or ()),
        sampler=sampler.value,
        prune=prune,
        workers=workers,
        cpus=cpus,
        runs_per_gpu=runs_per_gpu,
        address=address,
        dashboard=dashboard,
        dry_run=dry_run,
        rehearse=rehearse,
        retry=retry,
        redo_outdated=redo_outdated,
        keep=keep.value,
        checkpoint_seconds=checkpoint_seconds,
        max_hours=max_hours,
        max_failures=max_failures,
        run_timeout=run_timeout,
        node_timeout=node_timeout,
        cluster_gpus=cluster_gpus,
        cluster_cpus=cluster_cpus,
        log=tuple(dict.fromkeys(logger.value for logger in log or ())),
    )
    file = find_study(study)
    gc.disable()  # Torch's import makes many lasting objects. Scanning them, also at exit, takes over a second.
    from sweeps.engine.commands.run import sweep

    gc.freeze()
    gc.enable()
    exit_status = sweep(file, options).exit_status
    gc.freeze()
    raise typer.Exit(exit_status)


@app.command("list")
def list_studies() -> None:
    """Show each built-in study, and the tables and plots that it gives."""
    for name, study in shipped_studies().items():
        print(f"{name}\n    {study.question}\n    Yields: {'; '.join(study.artefacts)}")


@app.command()
def status(results: Results) -> None:
    """Show how many runs are done, running, failed and left."""
    from sweeps.engine.commands.status import show_status

    show_status(results)


@app.command()
def describe(
    dataset: DatasetName = "table",
    data: Data = None,
    pinned: Pinned = None,
    study: OwnCode = None,
    write: Annotated[Path | None, Option(metavar="FILE.yaml", help="Draft a description of your table.")] = None,
) -> None:
    """Show a dataset's columns, splits, classes and baselines."""
    from sweeps.engine.commands.inspection import describe_dataset, write_description

    if study:
        find_study(study)
    if write:
        write_description(dataset, _one(data), _pinned(pinned), write)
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
) -> None:
    """Rank a dataset's concepts by mRMR, from its annotations alone."""
    from sweeps.engine.commands.inspection import rank_dataset

    if study:
        find_study(study)
    rank_dataset(dataset, _one(data), _pinned(pinned), split.value, out)


@app.command()
def evaluate(
    results: Results,
    metric: Annotated[
        list[str] | None, Option(help="A value of eval.metrics. [default: leakage, if no --policy or --force]")
    ] = None,
    policy: Annotated[
        list[str] | None, Option(help="A value of eval.policies, such as oracle or random:group.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="How often a random policy is simulated.")] = 3,
    force: Annotated[
        bool, Option("--force", help="Compute again what is named, or everything, even if it is up to date.")
    ] = False,
    data: Annotated[list[Path] | None, Option(metavar="PATH", help="Where the data is now, if it has moved.")] = None,
    study: OwnCode = None,
) -> None:
    """Add metrics or correction policies to finished runs, without retraining."""
    from cbmcore.evaluation.evaluator import EvalConfig
    from sweeps.engine.commands.evaluate import evaluate_runs

    file = find_study(study).path if study else None
    metrics = metric or ([] if policy or force else ["leakage"])
    settings = EvalConfig.parse({"metrics": metrics, "policies": policy, "repeats": repeats})
    evaluate_runs(results, settings, force, _one(data), file)


@app.command()
def clean(
    results: Results,
    delete: Annotated[bool, Option("--delete", "--yes", help="Delete them. This can't be undone.")] = False,
) -> None:
    """List the runs that have left their study, with their size."""
    from sweeps.engine.commands.clean import clean as clean_stores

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
    study: OwnCode = None,
) -> None:
    """Cut a run to a concept budget and write it as safetensors and JSON."""
    from sweeps.engine.commands.export import export_run

    if study:
        find_study(study)
    export_run(results, run_id, budget, target_accuracy, out)


@app.command()
def predict(
    model: Annotated[Path, Argument(help="A folder written by `cbmsweep export`.")],
    inputs: Annotated[
        list[str], Argument(help="Image files or folders, texts, or a table of paths, texts or features.")
    ],
    correct: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="An expert's value for a concept. A table may have columns correct:NAME."),
    ] = None,
    column: Annotated[
        str | None, Option(help="The table's column of paths or texts. [default: image, or text]")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write a .csv or .parquet table.")] = None,
    all_concepts: Annotated[bool, Option("--all", help="Give every concept, not only the most influential.")] = False,
    as_json: Annotated[bool, Option("--json", help="One JSON object a line.")] = False,
    study: OwnCode = None,
) -> None:
    """Classify samples with an exported model, and say which concepts to check next."""
    from sweeps.engine.commands import prediction

    if study:
        find_study(study)
    wanted = prediction.Wanted(assignments(correct or [], "--correct"), column, out, as_json, all_concepts)
    raise typer.Exit(prediction.predict(model, inputs, wanted))


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' names may have letters that the output's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="cbmsweep")
    except (ValueError, OSError) as error:
        from analysis.store.schema import ResultsError

        if not isinstance(error, UserError | ResultsError | OSError):
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
