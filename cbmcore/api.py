"""The public names of `cbmcore`, and the two calls that a notebook starts from."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from cbmcore.base.errors import UserError as UserError
from cbmcore.built_in import SOURCES
from cbmcore.data.dataset import Dataset as Dataset
from cbmcore.data.dataset import Variable as Variable
from cbmcore.data.inputs import ImageFiles as ImageFiles
from cbmcore.data.inputs import Vectors as Vectors
from cbmcore.data.source import DataSource as DataSource
from cbmcore.data.source import load_dataset
from cbmcore.data.source import register_dataset as register_dataset
from cbmcore.evaluation.evaluator import evaluate as evaluate
from cbmcore.evaluation.metrics.catalogue import register_metric as register_metric
from cbmcore.exporting.predictor import Prediction as Prediction
from cbmcore.exporting.predictor import Predictor as Predictor
from cbmcore.models.protocol import Batch as Batch
from cbmcore.models.protocol import ConceptModel as ConceptModel
from cbmcore.models.protocol import Correction as Correction
from cbmcore.models.protocol import ModelConfig as ModelConfig
from cbmcore.models.protocol import Problem as Problem
from cbmcore.models.protocol import Step as Step
from cbmcore.models.protocol import register_loss as register_loss
from cbmcore.models.protocol import register_model as register_model
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import fit
from cbmcore.training.observed import Observed as Observed
from cbmcore.training.run import Run


def load(name: str, path: str | PathLike[str] | None = None, **options: Any) -> Dataset:
    """A dataset with its three splits. The options are the `data.*` keys."""
    return load_dataset(SOURCES[name].parse({"name": name, **options}), None if path is None else Path(path))


def train(config: Mapping[str, Any], path: str | PathLike[str] | None = None, seed: int = 0) -> Run:
    """Train one run here, without Ray. `config` holds dotted keys and `path` is the data."""
    parsed = RunConfig.parse(config)
    run = Run(parsed, load_dataset(parsed.data, None if path is None else Path(path)), seed)
    fit(run)
    return run
