"""The parts that compare a model's representation with its concepts."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cbmcore.data.dataset import Dataset
from cbmcore.data.statistics.ceiling import true_concept_predictor
from cbmcore.data.statistics.information import discretise
from cbmcore.evaluation.metrics.alignment import disentanglement, linear_cka
from cbmcore.evaluation.metrics.authors_urr import authors_urr
from cbmcore.evaluation.metrics.ois import ois
from cbmcore.evaluation.metrics.urr import ProbeData, Urr, urr
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.runtime.arrays import Array
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed

MOST_ROWS = 10_000


def _sampled_rows(seen: Observed) -> Tensor:
    if len(seen) <= MOST_ROWS:
        return torch.arange(len(seen))
    return torch.randperm(len(seen), generator=torch.Generator().manual_seed(0))[:MOST_ROWS]


def sample_of(seen: Observed) -> Observed:
    return seen if len(seen) <= MOST_ROWS else seen.take(_sampled_rows(seen))


def filled(seen: Observed) -> Tensor:
    """True concept columns, with a column's mean where it is unknown."""
    concepts, known, _ = seen.truth
    return torch.where(known, concepts, concepts.sum(0) / known.sum(0).clamp(min=1))


def _cka(seen: Observed, _: Context) -> Iterator[Measurement]:
    seen = sample_of(seen)
    yield Measurement("cka", len(seen.order), linear_cka(seen.representation.flatten(1), filled(seen)))


def _disentanglement(seen: Observed, _: Context) -> Iterator[Measurement]:
    seen = sample_of(seen)
    yield Measurement("disentanglement", len(seen.order), disentanglement(seen.representation, filled(seen)))


def _ois(seen: Observed, _: Context) -> Iterator[Measurement]:
    seen = sample_of(seen)
    concepts, known, _target = seen.truth
    above_median = filled(seen) > filled(seen).median(0).values
    bits = torch.where(seen.model.columns.continuous, above_median, concepts)
    yield Measurement("ois", len(seen.order), ois(seen.representation, bits * known, known, seen.seed))


def _nuisance_codes(dataset: Dataset) -> Array:
    pairs = zip(dataset.nuisance_values.T, dataset.nuisances, strict=True)
    return np.stack([discretise(column, nuisance)[0] for column, nuisance in pairs], 1)


def _kinds(dataset: Dataset) -> dict[str, Tensor]:
    """Return the prefix of each URR metric's name, with the mask [M] of its nuisances."""
    related = torch.tensor([nuisance.task_related for nuisance in dataset.nuisances])
    return {name: mask for name, mask in (("urr_task", related), ("urr_unrelated", ~related)) if mask.any()}


def _probe(seen: Observed, context: Context) -> Urr:
    """Estimate URR for z, for shuffled z and, if the model trains with noise, for z with that noise."""
    generator = torch.Generator().manual_seed(seen.seed)
    codes = _nuisance_codes(seen.dataset)
    noise = seen.model.noise

    def data(part: Observed) -> ProbeData:
        z = part.representation.flatten(1)
        variants = [z, z[torch.randperm(len(z), generator=generator)]]
        if noise:
            variants.append(z + noise * torch.randn(z.shape, generator=generator).to(z.device))
        return ProbeData(torch.stack(variants), filled(part), torch.from_numpy(codes[part.rows]).long().to(z.device))

    fit = sample_of(context.observe("train"))
    if seen.split == "test":
        stop = sample_of(context.observe("val"))
    else:  # The validation rows are being scored, so others must stop the probes.
        stop, fit = map(fit.take, torch.randperm(len(fit), generator=generator).tensor_split([max(1, len(fit) // 5)]))
    return urr(data(fit), data(stop), data(sample_of(seen)), seen.seed)


def _urr(seen: Observed, context: Context) -> Iterator[Measurement]:
    if not seen.dataset.nuisances:
        return
    result = _probe(seen, context)
    top = len(seen.order)
    for name, chosen in _kinds(seen.dataset).items():
        for suffix, shares in zip(("", "_floor", "_sampled"), result.scores.cpu(), strict=False):
            scores = torch.full((len(seen),), math.nan)
            scores[_sampled_rows(seen)] = shares[:, chosen].nanmean(1)
            yield Measurement.mean_of(name + suffix, top, scores)
        yield Measurement(f"{name}_entropy", top, result.predictive_entropy[0].cpu()[chosen].nanmean().item())
        yield Measurement(f"{name}_cap", top, result.cap.cpu()[chosen].clamp(0, 1).nanmean().item())
    predictor = true_concept_predictor(seen.dataset, tuple(seen.order.tolist()))
    yield Measurement.mean_of("true_concept_score", top, torch.from_numpy(predictor.scores(seen.rows)))


def _authors_urr(seen: Observed, context: Context) -> Iterator[Measurement]:
    if not seen.dataset.nuisances:
        return
    train = sample_of(context.observe("train"))
    scored = sample_of(seen)
    z = train.representation.flatten(1).cpu().numpy(), scored.representation.flatten(1).cpu().numpy()
    concepts = filled(train).cpu().numpy(), filled(scored).cpu().numpy()
    ratios = torch.from_numpy(authors_urr(z, concepts, _nuisance_codes(seen.dataset)[train.rows]))
    for name, chosen in _kinds(seen.dataset).items():
        yield Measurement(f"{name}_authors", len(seen.order), ratios[chosen].nanmean().item())


def _urr_specs(part: str, *suffixes: str) -> tuple[MetricSpec, ...]:
    return tuple(
        MetricSpec(f"urr_{kind}{suffix}", part, "fraction", higher_is_better=False, needs=(need,))
        for kind, need in (("task", Need.TASK_NUISANCES), ("unrelated", Need.UNRELATED_NUISANCES))
        for suffix in suffixes
    )


_URR_SPECS = (
    *_urr_specs("urr", "", "_floor", "_sampled", "_entropy", "_cap"),
    MetricSpec("true_concept_score", "urr", "fraction", rate="over_samples", is_objective=False),
)
_CODES = (Need.CONCEPT_CODES,)
_part = partial(Part, reads_representation=True)
LEAKAGE = (
    _part("urr", _urr, _URR_SPECS, version=3, has_scores=True),
    _part("cka", _cka, (MetricSpec("cka", "cka"),)),
    _part("disentanglement", _disentanglement, (MetricSpec("disentanglement", "disentanglement"),)),
    _part("ois", _ois, (MetricSpec("ois", "ois", higher_is_better=False, needs=_CODES),), needs=_CODES),
)
AUTHORS_URR = _part("urr_authors", _authors_urr, _urr_specs("urr_authors", "_authors"))
