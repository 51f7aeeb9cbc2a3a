"""The part `imbalance`: metrics that a common class can't carry, and results by class, concept and nuisance."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from cbmcore.data.dataset import Variable
from cbmcore.data.statistics.information import discretise
from cbmcore.evaluation.metrics.calibration import calibration_error
from cbmcore.evaluation.metrics.concept_f1 import ConceptF1
from cbmcore.evaluation.metrics.ranking import Ranked
from cbmcore.evaluation.metrics.task import balanced_accuracy
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part, PartOutput
from cbmcore.runtime.arrays import Array
from cbmcore.store.rows import Rows
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed

_CELLS_AT_ONCE = 2**21
_MOST_CLASSES_IN_GROUPS = 10


def _imbalance(seen: Observed, context: Context) -> PartOutput:
    if seen.model.is_classifier:
        probabilities = seen.class_probabilities()
        predicted = seen.decided().argmax(1)
        yield from _by_class(seen, probabilities, predicted)
        if not context.in_training:
            yield _confusion(seen, predicted)
            yield from _by_nuisance(seen, (predicted == seen.truth.target).cpu().numpy())
    if not seen.model.no_concepts and not seen.model.columns.continuous.all():
        yield from _by_concept(seen)


def _breakdown(seen: Observed, by: str, names: Array, samples: Array, values: dict[str, Array]) -> Iterator[Rows]:
    for metric, column in values.items():
        columns = {"split": seen.split, "by": by, "name": names, "metric": metric, "value": column, "samples": samples}
        yield Rows("breakdowns", columns)


def _by_class(seen: Observed, probabilities: Tensor, predicted: Tensor) -> PartOutput:
    """Yield the metrics that weigh classes equally, and the table by class.

    Means are over the classes that occur in the split, since an absent class has no recall, ROC area or precision
    curve.
    """
    target = seen.truth.target
    classes = seen.model.outputs
    top = seen.model.levels[-1]
    right = predicted == target
    support = target.bincount(minlength=classes)
    hits = target[right].bincount(minlength=classes).double()
    claims = predicted.bincount(minlength=classes)
    recall = hits / support

    logits = seen.output()
    ranks = logits - logits.flip(1) if classes == 2 else probabilities  # Log odds don't saturate.
    areas = []
    precisions = []
    area_scores = torch.zeros(len(target), dtype=torch.double, device=target.device)
    for chunk in torch.arange(classes, device=target.device).split(max(1, _CELLS_AT_ONCE // len(target))):
        ranked = Ranked(ranks[:, chunk].T, target == chunk[:, None], torch.ones_like(right))
        areas.append(ranked.auroc())
        precisions.append(ranked.average_precision())
        area_scores += ranked.auroc_scores().nansum(0)
    area = torch.cat(areas)
    average_precision = torch.cat(precisions)

    yield Measurement("auroc", top, area.nanmean().item(), lambda: area_scores / area.isfinite().sum())
    yield Measurement("average_precision", top, average_precision.nanmean().item())
    yield balanced_accuracy(predicted, target, top)
    yield Measurement("task_ece", top, calibration_error(probabilities.gather(1, predicted[:, None])[:, 0], right))
    per_class = {
        "recall": recall,
        "precision": hits / claims,
        "f1": 2 * hits / (support + claims),
        "auroc": area,
        "average_precision": average_precision,
    }
    values = {metric: column.cpu().numpy() for metric, column in per_class.items()}
    yield from _breakdown(seen, "class", np.array(seen.dataset.target.values), support.cpu().numpy(), values)


def _confusion(seen: Observed, predicted: Tensor) -> Rows:
    """Return the confusion matrix's non-empty cells. `value` is the share of the true class's samples."""
    names = np.array(seen.dataset.target.values)
    target = seen.truth.target.cpu().numpy()
    cells, counts = np.unique(target * len(names) + predicted.cpu().numpy(), return_counts=True)
    true, given = np.divmod(cells, len(names))
    columns = {
        "name": names[true],
        "item": names[given],
        "value": counts / np.bincount(target)[true],
        "samples": counts,
    }
    return Rows("breakdowns", {"split": seen.split, "by": "confusion", "metric": "share"} | columns)


def _by_nuisance(seen: Observed, right: Array) -> Iterator[Rows]:
    """Accuracy for each value of a nuisance and, if the classes are few, for each class within that value."""
    dataset = seen.dataset
    labels = dataset.labels[seen.rows]
    class_names = np.array(dataset.target.values)
    for nuisance, column in zip(dataset.nuisances, dataset.nuisance_values.T, strict=True):
        codes, count = discretise(column, nuisance)
        items = value_names(nuisance, column, codes, count)
        known = codes[seen.rows] >= 0
        groupings = {"nuisance": (codes[seen.rows], items)}
        if len(class_names) <= _MOST_CLASSES_IN_GROUPS:
            crossed = np.array([f"{value}, {name}" for value in items for name in class_names])
            groupings["nuisance and class"] = (codes[seen.rows] * len(class_names) + labels, crossed)
        for by, (group, names) in groupings.items():
            present, position, sizes = np.unique(group[known], return_inverse=True, return_counts=True)
            accuracy = np.bincount(position, right[known]) / sizes
            columns = {"name": nuisance.name, "item": names[present], "value": accuracy, "samples": sizes}
            yield Rows("breakdowns", {"split": seen.split, "by": by, "metric": "accuracy"} | columns)


def value_names(nuisance: Variable, column: Array, codes: Array, count: int) -> Array:
    if nuisance.kind != "continuous":
        return np.array(nuisance.values or ("0", "1"))
    names = []
    for code in range(count):
        values = column[codes == code]
        ends = dict.fromkeys(f"{end:g}" for end in (values.min(), values.max())) if len(values) else ()
        names.append(" to ".join(ends))
    return np.array(names)


def _by_concept(seen: Observed) -> PartOutput:
    """Yield each concept's accuracy, ROC area and macro F1."""
    columns = seen.model.columns
    truth, known, _ = seen.truth
    predicted = columns.decode(seen.probabilities)
    f1 = ConceptF1.of(seen, predicted)
    areas = Ranked(seen.probabilities.T, ((truth > 0.5) & known).T, known.T).auroc().cpu()

    firsts = columns.offsets[:-1]
    samples = known[:, firsts].sum(0).cpu()
    right = (predicted == columns.decode(truth)) & known[:, firsts]
    accuracy = right.sum(0).double().cpu() / samples
    area = areas[firsts]
    for j, (start, stop) in enumerate(pairwise(columns.offsets)):
        if columns.concepts[j].kind == "categorical":
            area[j] = areas[start:stop].nanmean()
        elif columns.concepts[j].kind == "continuous":
            accuracy[j] = math.nan
            area[j] = math.nan

    yield f1.measurement(seen.model.levels[-1])
    names = np.array([concept.name for concept in columns.concepts])
    values = {"accuracy": accuracy.numpy(), "macro_f1": f1.of_concepts().cpu().numpy(), "auroc": area.numpy()}
    yield from _breakdown(seen, "concept", names, samples.numpy(), values)


_spec = partial(MetricSpec, part="imbalance", each_epoch=True, needs=(Need.CLASSES,))
IMBALANCE = Part(
    "imbalance",
    _imbalance,
    (
        _spec("auroc", rate="over_classes"),
        _spec("average_precision", rate="over_samples"),
        _spec("balanced_accuracy", unit="fraction", rate="over_classes"),
        _spec("task_ece", higher_is_better=False),
        _spec("concept_macro_f1", unit="fraction", rate="over_samples", needs=(Need.CONCEPTS, Need.DISCRETE_CONCEPTS)),
    ),
    has_scores=True,
    stores_names=True,
)
