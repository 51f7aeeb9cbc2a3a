"""The part `details`: a row for each concept, the members of each subgroup, and the model's table of each class."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cbmcore.data.dataset import Variable
from cbmcore.data.statistics.information import discretise
from cbmcore.evaluation.metrics.imbalance import value_names
from cbmcore.evaluation.part import Context, Part
from cbmcore.evaluation.policies.judging import judge
from cbmcore.evaluation.policies.situation import Situation
from cbmcore.models.layers.summed import summing
from cbmcore.models.protocol import ConceptModel
from cbmcore.runtime.arrays import Array
from cbmcore.store.rows import Rows
from cbmcore.training.observed import Observed

_MOST_ROWS = 2000
_LEAST_ROWS = 100
_PASSES_A_CHUNK = 200
_NUMBERS_AT_ONCE = 2**21


def _details(seen: Observed, _: Context) -> Iterator[Rows]:
    if seen.is_correctable:
        yield from _concept_rows(seen)
    for name, item, members in subgroups_of(seen):
        place = {"split": seen.split, "by": "subgroup", "name": name, "item": item}
        yield Rows("details", place | {"samples": len(members), "members": members[None]})
    table = class_table(seen.model)
    if table is not None:
        classes = seen.dataset.target.values
        columns = column_names(seen.model)
        cells = {"name": np.repeat(classes, len(columns)), "item": np.tile(columns, len(classes))}
        yield Rows("details", {"split": seen.split, "by": "class table", "value": table.ravel()} | cells)


def column_names(model: ConceptModel) -> list[str]:
    """Name the model's columns. A categorical concept has a column `CONCEPT=VALUE` for each value."""
    concepts = model.problem.concepts
    return [
        name
        for c in concepts
        for name in ([f"{c.name}={v}" for v in c.values] if c.kind == "categorical" else [c.name])
    ]


def class_table(model: ConceptModel) -> Array | None:
    """Return the model's belief [C, D] of each class's concepts, with a continuous concept in its own unit."""
    table = model.class_table()
    return None if table is None else (table * model.columns.std + model.columns.mean).double().cpu().numpy()


def _scores_of_concepts(seen: Observed) -> dict[str, Array]:
    truth = seen.dataset.concept_values[seen.rows][:, seen.order]
    predicted = seen.model.columns.decode(seen.probabilities).cpu().numpy()
    columns = zip(seen.model.problem.concepts, truth.T, predicted.T, strict=True)
    scores = np.array([_concept_scores(*of_concept) for of_concept in columns])
    return dict(zip(("prevalence", "score", "baseline", "half_width"), scores.T, strict=True))


def not_learnt(seen: Observed) -> Array:
    """Return [K] whether a concept is predicted no better than by a constant, as far as these samples show."""
    scores = _scores_of_concepts(seen)
    return scores["score"] - scores["half_width"] <= scores["baseline"]


def _concept_rows(seen: Observed) -> Iterator[Rows]:
    concepts = seen.model.problem.concepts
    values = _scores_of_concepts(seen)
    truth = seen.dataset.concept_values[seen.rows][:, seen.order]
    common = {
        "split": seen.split,
        "by": "concept",
        "name": [c.name for c in concepts],
        "samples": (~np.isnan(truth)).sum(0),
    }
    for metric, column in (values | {"gain": _gains(seen, torch.from_numpy(truth).to(seen.state.device))}).items():
        yield Rows("details", common | {"item": metric, "value": column})


def _concept_scores(concept: Variable, truth: Array, predicted: Array) -> tuple[float, float, float, float]:
    """Return a concept's prevalence, its balanced accuracy or R², a constant's score, and half the 95% interval."""
    is_known = ~np.isnan(truth)
    truth = truth[is_known]
    predicted = predicted[is_known]
    if len(np.unique(truth)) < 2:
        return truth[0] if len(truth) and concept.kind == "binary" else math.nan, math.nan, math.nan, math.nan
    if concept.kind == "continuous":
        shares = ((truth - truth.mean()) ** 2 - (truth - predicted) ** 2) / truth.var()
        return math.nan, shares.mean(), 0.0, 1.96 * shares.std() / math.sqrt(len(shares))
    _, values, counts = np.unique(truth, return_inverse=True, return_counts=True)
    hits = np.bincount(values, truth == predicted)
    smoothed = (hits + 1) / (counts + 2)
    half_width = 1.96 * math.sqrt((smoothed * (1 - smoothed) / counts).sum()) / len(counts)
    prevalence = truth.mean() if concept.kind == "binary" else counts.max() / len(truth)
    return prevalence, (hits / counts).mean(), 1 / len(counts), half_width


@torch.no_grad()
def _gains(seen: Observed, truth: Tensor) -> Array:
    """[K] what correcting only that concept adds to balanced accuracy, or to R². NaN if the model is too slow."""
    model = seen.model
    count = truth.shape[1]
    most = _MOST_ROWS if summing(model) else min(_MOST_ROWS, _PASSES_A_CHUNK * model.rows_at_once // count)
    if most < min(_LEAST_ROWS, len(seen)):
        return np.full(count, math.nan)
    rows = torch.randperm(len(seen), generator=torch.Generator().manual_seed(0))[:most].to(truth.device)
    target = seen.truth.target[rows]
    units = torch.arange(count, device=truth.device)
    variance = None if model.is_classifier else target.var(correction=0)
    whole = Situation(model, seen.state[rows], torch.full_like(truth[rows], torch.nan), units, torch.Generator())
    size = max(1, _NUMBERS_AT_ONCE // (count * model.outputs))
    changes = []
    for some, answers, labels in zip(whole.split(size), truth[rows].split(size), target.split(size), strict=True):
        after = seen.decisive(some.outputs_if_each(answers), share=(~answers.isnan()).double() / count)
        before = seen.decisive(some.output()[:, None])
        changes.append(judge(after, labels, variance)[..., 0] - judge(before, labels, variance)[..., 0])
    weights = 1 / target.bincount()[target] if model.is_classifier else torch.ones_like(target)
    return (weights @ torch.cat(changes) / weights.sum()).double().cpu().numpy()


def subgroups_of(seen: Observed) -> Iterator[tuple[str, str, Array]]:
    """Yield each subgroup's column, its value, and its members' positions in the split, as in `sample_scores`."""
    for variable, column in seen.dataset.subgroups:
        codes, count = discretise(column, variable, bins=4)
        for code, item in enumerate(value_names(variable, column, codes, count)):
            members = np.flatnonzero(codes[seen.rows] == code)
            if len(members):
                yield variable.name, str(item), members


DETAILS = Part("details", _details, stores_names=True)
