"""The part `ordered_classes`: scores that count a near miss as less wrong than a far one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cbmcore.data.dataset import Dataset
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed


def _ordered_classes(seen: Observed, _: Context) -> Iterator[Measurement]:
    if not seen.dataset.class_order:
        return
    top = len(seen.order)
    ranks = _ranks(seen.dataset).to(seen.state.device)
    said = ranks[seen.decided().argmax(1)]
    true = ranks[seen.truth.target]
    yield Measurement.mean_of("mean_absolute_error", top, (said - true).abs())

    # Cohen's kappa with quadratic weights sets the squared distances beside those of answers given at random.
    squares = (said - true).square()
    by_chance = ((said - true.mean()).square() + true.var(correction=0)).mean()
    kappa = 1 - squares.mean() / by_chance

    def kappa_scores() -> Tensor:
        on_chance = (said - true.mean()).square() + (true - said.mean()).square()
        return kappa - (squares - squares.mean() - (1 - kappa) * (on_chance - on_chance.mean())) / by_chance

    yield Measurement("weighted_kappa", top, kappa.item(), kappa_scores)


def _ranks(dataset: Dataset) -> Tensor:
    return torch.tensor([dataset.class_order.index(name) for name in dataset.target.values], dtype=torch.double)


_SPECS = (
    MetricSpec("weighted_kappa", "ordered_classes", each_epoch=True, needs=(Need.ORDERED_CLASSES,)),
    MetricSpec(
        "mean_absolute_error", "ordered_classes", higher_is_better=False, each_epoch=True, needs=(Need.ORDERED_CLASSES,)
    ),
)
ORDERED_CLASSES = Part(
    "ordered_classes", _ordered_classes, _SPECS, (Need.ORDERED_CLASSES,), has_scores=True, stores_names=True
)
