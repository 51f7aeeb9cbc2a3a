"""The parts `urr`, `cka`, `disentanglement` and `ois`, which compare a model's representation with its concepts."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cbmcore.data.information import discretise
from cbmcore.evaluation.metrics.alignment import disentanglement, linear_cka
from cbmcore.evaluation.metrics.ois import ois
from cbmcore.evaluation.metrics.spec import Measurement, MetricSpec, Need
from cbmcore.evaluation.metrics.urr import ProbeData, urr
from cbmcore.evaluation.part import Context, Part
from cbmcore.training.observed import Observed

MOST_ROWS = 10_000


def _sample(seen: Observed) -> Observed:
    if len(seen) <= MOST_ROWS:
        return seen
    return seen.take(torch.randperm(len(seen), generator=torch.Generator().manual_seed(0))[:MOST_ROWS])


def _filled(seen: Observed) -> Tensor:
    """True concept columns, with a column's mean where it is unknown."""
    concepts, known, _ = seen.truth
    return torch.where(known, concepts, concepts.sum(0) / known.sum(0).clamp(min=1))


def _cka(seen: Observed, _: Context) -> Iterator[Measurement]:
    seen = _sample(seen)
    yield Measurement("cka", len(seen.order), linear_cka(seen.representation.flatten(1), _filled(seen)))


def _disentanglement(seen: Observed, _: Context) -> Iterator[Measurement]:
    seen = _sample(seen)
    yield Measurement("disentanglement", len(seen.order), disentanglement(seen.representation, _filled(seen)))


def _ois(seen: Observed, _: Context) -> Iterator[Measurement]:
    seen = _sample(seen)
    concepts, known, _target = seen.truth
    above_median = _filled(seen) > _filled(seen).median(0).values
    bits = torch.where(seen.model.columns.continuous, above_median, concepts)
    yield Measurement("ois", len(seen.order), ois(seen.representation, bits * known, known, seen.seed))


def _urr(seen: Observed, context: Context) -> Iterator[Measurement]:
    dataset, noise = seen.dataset, seen.model.noise
    if not dataset.nuisances:
        return
    generator = torch.Generator().manual_seed(seen.seed)
    pairs = zip(dataset.nuisance_values.T, dataset.nuisances, strict=True)
    codes = np.stack([discretise(column, nuisance)[0] for column, nuisance in pairs], 1)

    def data(part: Observed) -> ProbeData:
        z = part.representation.flatten(1)
        variants = [z, z[torch.randperm(len(z), generator=generator)]]
        if noise:
            variants.append(z + noise * torch.randn(z.shape, generator=generator).to(z.device))
        return ProbeData(torch.stack(variants), _filled(part), torch.from_numpy(codes[part.rows]).long().to(z.device))

    fit = _sample(context.observe("train"))
    if seen.split == "test":
        stop = _sample(context.observe("val"))
    else:  # The validation rows are being scored, so others must stop the probes.
        stop, fit = map(fit.take, torch.randperm(len(fit), generator=generator).tensor_split([max(1, len(fit) // 5)]))
    result = urr(data(fit), data(stop), data(_sample(seen)), seen.seed)
    rows = dict(zip(("", "_floor", "_sampled"), result.cross_entropy.cpu(), strict=False))
    rows["_entropy"] = result.predictive_entropy[0].cpu()
    related = torch.tensor([nuisance.task_related for nuisance in dataset.nuisances])
    for kind, chosen in (("task", related), ("unrelated", ~related)):
        for variant, values in rows.items():
            value = values[chosen].nanmean().item() if chosen.any() else math.nan
            yield Measurement(f"urr_{kind}{variant}", len(seen.order), value)


_URR_SPECS = tuple(
    MetricSpec(f"urr_{kind}{variant}", "urr", "fraction", higher_is_better=False, needs=(need,))
    for kind, need in (("task", Need.TASK_NUISANCES), ("unrelated", Need.UNRELATED_NUISANCES))
    for variant in ("", "_floor", "_sampled", "_entropy")
)
_CODES = (Need.CONCEPT_CODES,)
_part = partial(Part, reads_representation=True)
LEAKAGE = (
    _part("urr", _urr, _URR_SPECS, version=2),
    _part("cka", _cka, (MetricSpec("cka", "cka"),)),
    _part("disentanglement", _disentanglement, (MetricSpec("disentanglement", "disentanglement"),)),
    _part("ois", _ois, (MetricSpec("ois", "ois", higher_is_better=False, needs=_CODES),), needs=_CODES),
)
