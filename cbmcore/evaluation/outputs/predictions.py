"""The part `predictions`: what the model says of each sample, so that any metric can be computed later."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from cbmcore.data.dataset import TEST, VAL
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.evaluation.part import Context, Part
from cbmcore.runtime.arrays import Array
from cbmcore.store.rows import Rows
from cbmcore.training.observed import Observed

ALL_CLASSES_UP_TO = 20
TOP_CLASSES = 5
EXACT_CELLS_UP_TO = 250_000
_LOGIT_STEP = 1 / 64
_LARGEST_LOGIT = 16


def _predictions(seen: Observed, _: Context) -> Iterator[Rows]:
    dataset = seen.dataset
    model = seen.model
    common: dict[str, object] = {"split": seen.split, "sample": seen.rows}
    if isinstance(dataset.inputs, ImageFiles):
        common["path"] = pa.array([str(name) for name in np.asarray(dataset.inputs.names)[seen.rows]])
    if dataset.groups is not None:
        common["group"] = dataset.groups[seen.rows]
    for level in model.levels:
        describe = _class_columns if model.is_classifier else _number_columns
        yield Rows("predictions", common | {"level": level} | describe(seen, level))
    if not model.no_concepts:
        yield _concept_rows(seen)


def _named(indices: Array, names: Sequence[str]) -> pa.Array:
    return pa.DictionaryArray.from_arrays(indices.astype(np.int32), pa.array(names, pa.string()))


def _class_columns(seen: Observed, level: int) -> dict[str, object]:
    names = seen.dataset.target.values
    target = seen.truth.target
    output = seen.decided(level)
    probabilities = seen.class_probabilities(level)
    if len(names) <= ALL_CLASSES_UP_TO:
        listed = torch.arange(len(names), device=target.device).expand_as(output)
        kept = torch.ones_like(listed, dtype=torch.bool)
    else:
        listed = torch.cat([output.topk(TOP_CLASSES).indices, target[:, None]], 1)
        kept = torch.ones_like(listed, dtype=torch.bool)
        kept[:, -1] = (listed[:, :-1] != target[:, None]).all(1)
    ends = np.append(0, kept.sum(1).cumsum(0).cpu().numpy()).astype(np.int32)
    columns = {
        "target": _named(target.cpu().numpy(), names),
        "predicted": _named(output.argmax(1).cpu().numpy(), names),
        "classes": pa.ListArray.from_arrays(ends, pa.array(names).take(listed[kept].cpu().numpy())),
        "probabilities": pa.ListArray.from_arrays(ends, probabilities.gather(1, listed)[kept].cpu().numpy()),
    }
    if not seen.model.no_concepts:
        columns["corrected"] = _named(seen.decided(level, level).argmax(1).cpu().numpy(), names)
    if not seen.model.no_concepts and len(names) == 2:
        corrected = seen.class_probabilities(level, level).flatten().cpu().numpy()
        columns["corrected_probabilities"] = pa.ListArray.from_arrays(ends, corrected)
    return columns


def _number_columns(seen: Observed, level: int) -> dict[str, object]:
    mean, scale = seen.network.target_scale
    columns: dict[str, object] = {
        "target_number": seen.dataset.labels[seen.rows],
        "predicted_number": (seen.output(level)[:, 0] * scale + mean).cpu().numpy(),
    }
    if not seen.model.no_concepts:
        columns["corrected_number"] = (seen.output(level, level)[:, 0] * scale + mean).cpu().numpy()
    return columns


def _concept_rows(seen: Observed) -> Rows:
    """A row for each sample and column. A continuous concept has its value in place of a probability."""
    columns = seen.model.columns
    probabilities = seen.probabilities
    if np.isin(seen.dataset.split, (VAL, TEST)).sum() * columns.width > EXACT_CELLS_UP_TO:
        probabilities = torch.where(columns.continuous, probabilities, _rounded(probabilities))
    predicted = probabilities * columns.std + columns.mean
    truth = torch.where(seen.truth.known, seen.truth.concepts * columns.std + columns.mean, torch.nan)

    concepts = columns.concepts
    values = [value for c in concepts for value in (c.values if c.kind == "categorical" else [""])]
    distinct, value_index = np.unique(values, return_inverse=True)
    names, name_index = np.unique([concept.name for concept in concepts], return_inverse=True)
    rows = {
        "split": seen.split,
        "sample": np.repeat(seen.rows, columns.width),
        "concept": _named(np.tile(name_index[columns.owner.cpu().numpy()], len(seen)), names.tolist()),
        "category": _named(np.tile(value_index, len(seen)), distinct.tolist()),
        "truth": truth.flatten().cpu().numpy(),
        "predicted": predicted.flatten().cpu().numpy(),
    }
    return Rows("concept_predictions", rows)


def _rounded(probabilities: Tensor) -> Tensor:
    """Round probabilities on the logit scale, so that they compress to 11 bits. No value crosses 0.5."""
    logits = probabilities.double().logit().clamp(-_LARGEST_LOGIT + _LOGIT_STEP, _LARGEST_LOGIT)
    return (((logits / _LOGIT_STEP).ceil() - 0.5) * _LOGIT_STEP).sigmoid().float()


PREDICTIONS = Part("predictions", _predictions, on_validation=True, stores_names=True)
