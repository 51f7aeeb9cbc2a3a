"""The public names of `cbmcore`, and the calls that a notebook starts from."""

import warnings
from collections.abc import Mapping
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from cbmcore.built_in import SOURCES
from cbmcore.config.errors import UserError as UserError
from cbmcore.config.errors import unknown, without_credentials
from cbmcore.config.train import START_FROM
from cbmcore.data.checks.leaks import void_reasons
from cbmcore.data.dataset import Dataset as Dataset
from cbmcore.data.dataset import Variable as Variable
from cbmcore.data.images.inputs import ImageFiles as ImageFiles
from cbmcore.data.inputs import Vectors as Vectors
from cbmcore.data.loading import (
    ablated,
    limited,
    load_annotations,
    load_dataset,
    require_two_classes,
    with_positive_class,
    with_validation,
)
from cbmcore.data.source import DataSource as DataSource
from cbmcore.data.source import register_dataset as register_dataset
from cbmcore.data.statistics.ordering import rank_concepts
from cbmcore.data.summary import describe as describing
from cbmcore.data.texts.inputs import Texts as Texts
from cbmcore.evaluation.catalogue import register_metric as register_metric
from cbmcore.evaluation.evaluator import evaluate as evaluate
from cbmcore.evaluation.policies.policy import register_policy as register_policy
from cbmcore.evaluation.policies.situation import Situation as Situation
from cbmcore.exporting.exporter import TrustMode, cut_to_budget
from cbmcore.exporting.figures import ScoredSamples
from cbmcore.exporting.onnx_file import to_onnx
from cbmcore.exporting.prediction import Prediction as Prediction
from cbmcore.exporting.predictor import Predictor as Predictor
from cbmcore.exporting.weights import Weights
from cbmcore.models.encoders.own_backbones import register_backbone as register_backbone
from cbmcore.models.protocol import Batch as Batch
from cbmcore.models.protocol import ConceptModel as ConceptModel
from cbmcore.models.protocol import Correction as Correction
from cbmcore.models.protocol import ModelConfig as ModelConfig
from cbmcore.models.protocol import Problem as Problem
from cbmcore.models.protocol import Step as Step
from cbmcore.models.protocol import register_loss as register_loss
from cbmcore.models.protocol import register_model as register_model
from cbmcore.parents import find_parents, load_parent
from cbmcore.store.privacy import unmarked
from cbmcore.swept import SweptRun, choose_run, find_run
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import fit
from cbmcore.training.observed import Observed as Observed
from cbmcore.training.operating_threshold import check_validation
from cbmcore.training.parent import check_parent
from cbmcore.training.run import Run

if TYPE_CHECKING:
    import pandas as pd

Location = str | PathLike[str]


def _source(name: str, options: Mapping[str, Any]) -> DataSource:
    name = "table" if name == "custom" and name not in SOURCES.entries else name  # The study that reads a table.
    values = {key.removeprefix("data."): value for key, value in options.items()}
    return SOURCES[name].parse(values | {"name": name})


def _path(path: Location | None) -> Path | None:
    return None if path is None else Path(path)


def load(name: str, path: Location | None = None, **options: Any) -> Dataset:
    """A dataset with its three splits.

    Args:
        name: A value of `data.name`, such as `"cub"`, or `"table"` for your own.
        path: The dataset's folder, your table, or its description.
        options: Other `data.*` keys, without the prefix.

    Examples:
        >>> dataset = cbmcore.load("table", "table.csv", test_fraction=0.4)
        >>> len(dataset), len(dataset.rows("test")), len(dataset.concepts)
        (600, 240, 8)
    """
    return load_dataset(_source(name, options), _path(path))


def describe(name: str, path: Location | None = None, **options: Any) -> describing.Description:
    """A dataset's splits, classes, concepts and baselines, as `cbmsweep describe` prints them. It needs no images.

    Args:
        name: As in `load`.
        path: As in `load`.
        options: As in `load`.

    Examples:
        >>> description = cbmcore.describe("table", "table.csv")
        >>> description.facts["Concepts"], description.warnings
        ('8 in 2 groups', ())
    """
    source = _source(name, options)
    dataset = limited(source, with_validation(source, load_annotations(source, _path(path))))
    require_two_classes(dataset)
    return describing.describe(ablated(source, with_positive_class(source, dataset)), source.origin())


def rank(
    name: str,
    path: Location | None = None,
    *,
    split: str = "train",
    order: str = "mrmr",
    **options: Any,
) -> "pd.DataFrame":
    """A dataset's concepts in order, with their relevance and redundancy in nats, as `cbmsweep rank` gives them.

    Args:
        name: As in `load`.
        path: As in `load`.
        split: Rank on `"train"`, before validation rows are cut from it, or on `"all"` rows.
        order: A value of `model.order`.
        options: As in `load`. A table's `data.split` key is given with its prefix: `**{"data.split": COLUMN}`.

    Examples:
        >>> ranking = cbmcore.rank("table", "table.csv", split="all")
        >>> ranking.concept[0], round(float(ranking.relevance[0]), 3)
        ('a::c0', 0.693)
    """
    import pandas as pd

    if split not in ("train", "all"):
        raise UserError(f"Concepts are ranked on 'train' or on 'all' rows, not on '{split}'.")
    source = _source(name, options)
    dataset = ablated(source, limited(source, load_annotations(source, _path(path))))
    chosen = np.arange(len(dataset)) if split == "all" else dataset.rows("train")
    ranking = pd.DataFrame(rank_concepts(dataset, order, 0, chosen).table(dataset))
    ranking.attrs = {
        "rows": len(chosen),
        "notes": tuple(map(unmarked, dataset.notes)),
        "warnings": list(map(unmarked, describing.ranking_warnings(dataset))),
    }
    return ranking


def train(config: Mapping[str, Any], path: Location | None = None, seed: int = 0) -> Run:
    """Train one run in this process, without Ray.

    Args:
        config: Dotted keys. `data.name` and `model.name` are required.
        path: The dataset's folder, or your table.
        seed: Of the initial weights, the batches and, with `data.resample`, the data.

    Examples:
        >>> run = cbmcore.train({"data.name": "table", "model.name": "matryoshka", "train.epochs": 5}, "table.csv")
        >>> run.model.levels
        (2, 4, 8)
    """
    parent = None
    if config.get(START_FROM):
        parents = find_parents(config[START_FROM])
        if len(parents) > 1:
            raise UserError(f"{START_FROM} names an arm with {len(parents)} configs. Name one of its runs.")
        parent = parents[0].run_for(seed, config.get("data.draw", seed))
        config = parent.inherited("model.", "backbone.", "train.") | dict(config)
    parsed = RunConfig.parse(config)
    if parsed.data.has_draws and parsed.data.draw is None:
        parsed = RunConfig.parse({**config, "data.draw": seed})
    dataset = load_dataset(parsed.data, _path(path))
    if parent:
        check_parent(without_credentials(parent.address), parent.facts(), parsed.resolve(dataset), dataset)
    run = Run(parsed, dataset, seed, parent=load_parent(parent.address) if parent else None)
    fit(run)
    return run


def open_run(results: Location, run_id: str, data: Location | None = None) -> SweptRun:
    """A run that a sweep stored, ready for `evaluate`, and for its own `curve` and `predict`.

    If it uses your own model or dataset, import the file that defines them first.

    Args:
        results: A results folder or URI, or a folder that holds several.
        run_id: The run's id, or the start of it.
        data: Where the data is now, if it has moved.

    Examples:
        >>> run_id = analysis.load("results/example").runs.run_id[0]
        >>> run = cbmcore.open_run("results/example", run_id)
        >>> bool(np.isclose(run.curve("random")[0], cbmcore.evaluate(run)["accuracy", 8]))
        True
        >>> run.predict(run.dataset.inputs.values[0]).level
        8
    """
    return find_run(results, run_id).open(data)


def export(
    source: Location | Run,
    out: Location,
    budget: int | None = None,
    *,
    run: str | None = None,
    target_accuracy: float = 0.9,
    overwrite: bool = False,
    onnx: bool = False,
    trust: TrustMode = "weighed",
    answers: Location | None = None,
) -> Path:
    """Cut a model to its first concepts, and write it as a folder that `Predictor` loads. Returns that folder.

    Args:
        source: A results folder or URI, or a run from `train` or `open_run`.
        out: The folder to write.
        budget: How many concepts to keep. Default: all.
        run: The id of a run in the results. Default: the first seed of the config that is best on validation at this
            budget.
        target_accuracy: What the stopping rule aims for.
        overwrite: Replace files of an export's names even if cbmsweep didn't write them, or they have changed since.
        onnx: Also write `model.onnx`.
        trust: `"weighed"` counts a person's answers as evidence about the class. `"full"` takes them as facts.
        answers: A table of new samples with their classes and your own people's answers, to fit that weight to.

    Examples:
        >>> folder = cbmcore.export("results/example", "model", budget=4)
        >>> sorted(file.name for file in folder.iterdir())
        ['MODEL_CARD.md', 'model.json', 'model.safetensors']
    """
    if not 0 <= target_accuracy <= 1:
        raise UserError(f"target_accuracy={target_accuracy} must be a fraction from 0 to 1.")
    if trust not in get_args(TrustMode):
        raise unknown("trust", trust, get_args(TrustMode))
    if isinstance(source, Run):
        provenance = {"seed": source.seed, "data_fingerprint": source.dataset.fingerprint}
        notes = [*source.dataset.notes, *(f"Warning: {warning}" for warning in check_validation(source.dataset))]
        provenance |= {"data_notes": notes, "config": source.config.dotted(), "void": void_reasons(source.dataset)}
        provenance["finished"] = datetime.now(UTC).isoformat(timespec="seconds")
        weights = Weights.of(source, budget=budget)
        cut = cut_to_budget(weights, budget, target_accuracy, provenance, ScoredSamples.of_run(source), trust)
    else:
        cut = choose_run(source, budget, run)[0].export(budget, target_accuracy, trust)
    if answers is not None:
        from cbmcore.exporting.own_answers import fitted_to_answers  # It needs pyarrow's table readers.

        fitted, notes = fitted_to_answers(cut, Path(answers), {})
        if fitted is cut:
            warnings.warn(notes[-1], stacklevel=2)
        cut = fitted
    cut.write(Path(out), overwrite, to_onnx(cut) if onnx else b"")
    return Path(out)
