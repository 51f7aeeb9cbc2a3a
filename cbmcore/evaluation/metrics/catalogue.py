"""The optional metrics by name, as `eval.metrics` lists them. A user's own are registered the same way."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from cbmcore.base.registry import Registry
from cbmcore.data.information import discretise
from cbmcore.evaluation.metrics.alignment import disentanglement, linear_cka
from cbmcore.evaluation.metrics.calibration import auroc, brier, calibration_error
from cbmcore.evaluation.metrics.ois import ois
from cbmcore.evaluation.metrics.urr import ProbeData, urr
from cbmcore.training.observed import Observed

Metric = Callable[[Observed, Callable[[str], Observed]], dict[str, float]]
"""Takes the split to score and a way to observe `train` and `val`, and gives figures by name. NaN means n/a."""

METRICS = Registry[Metric]("metric")
register_metric = METRICS.register

MOST_ROWS = 10_000


def _sample(seen: Observed) -> Observed:
    if len(seen) <= MOST_ROWS:
        return seen
    return seen.take(torch.randperm(len(seen), generator=torch.Generator().manual_seed(0))[:MOST_ROWS])


def _filled(seen: Observed) -> Tensor:
    """True concept columns, with a column's mean where it is unknown."""
    concepts, known, _ = seen.truth
    return torch.where(known, concepts, concepts.sum(0) / known.sum(0).clamp(min=1))


@register_metric("calibration")
def _calibration(seen: Observed, _: object) -> dict[str, float]:
    columns, (truth, known, _) = seen.model.columns, seen.truth
    if seen.model.no_concepts or columns.continuous.all():
        return {}
    confidence = columns.confidence(seen.probabilities)
    right = columns.decode(seen.probabilities) == columns.decode(truth)
    errors, scores = [], []
    for j, (start, stop) in enumerate(pairwise(columns.offsets)):
        if not columns.continuous[start] and (rows := known[:, start]).any():
            errors.append(calibration_error(confidence[rows, j], right[rows, j]))
            scores.append(brier(seen.probabilities[rows, start:stop], truth[rows, start:stop]))
    areas = auroc(seen.probabilities.T, truth.T > 0.5, known.T)[~columns.continuous]
    return {
        "concept_auroc": areas.nanmean().item(),
        "concept_ece": float(np.mean(errors)),
        "concept_brier": float(np.mean(scores)),
    }


@register_metric("cka")
def _cka(seen: Observed, _: object) -> dict[str, float]:
    seen = _sample(seen)
    return {"cka": linear_cka(seen.representation.flatten(1), _filled(seen))}


@register_metric("disentanglement")
def _disentanglement(seen: Observed, _: object) -> dict[str, float]:
    seen = _sample(seen)
    return {"disentanglement": disentanglement(seen.representation, _filled(seen))}


@register_metric("ois")
def _ois(seen: Observed, _: object) -> dict[str, float]:
    seen = _sample(seen)
    if seen.model.problem.side_inputs:  # Its codes are phrases, which match no concept.
        return {}
    concepts, known, _ = seen.truth
    bits = torch.where(seen.model.columns.continuous, _filled(seen) > _filled(seen).median(0).values, concepts)
    return {"ois": ois(seen.representation, bits * known, known, seen.seed)}


@register_metric("urr")
def _urr(seen: Observed, observe: Callable[[str], Observed]) -> dict[str, float]:
    dataset, noise = seen.dataset, seen.model.noise
    if not dataset.nuisances:
        return {}
    generator = torch.Generator().manual_seed(seen.seed)
    codes = np.stack(
        [discretise(column, v)[0] for column, v in zip(dataset.nuisance_values.T, dataset.nuisances, strict=True)],
        1,
    )

    def data(part: Observed) -> ProbeData:
        z = part.representation.flatten(1)
        variants = [z, z[torch.randperm(len(z), generator=generator)]]
        if noise:
            variants.append(z + noise * torch.randn(z.shape, generator=generator).to(z.device))
        return ProbeData(torch.stack(variants), _filled(part), torch.from_numpy(codes[part.rows]).long().to(z.device))

    fit = _sample(observe("train"))
    if seen.split == "test":
        stop = _sample(observe("val"))
    else:  # The validation rows are being scored, so others must stop the probes.
        stop, fit = map(fit.take, torch.randperm(len(fit), generator=generator).tensor_split([max(1, len(fit) // 5)]))
    result = urr(data(fit), data(stop), data(_sample(seen)), seen.seed)
    rows = dict(zip(("", "_floor", "_sampled"), result.cross_entropy.cpu(), strict=False))
    rows["_entropy"] = result.predictive_entropy[0].cpu()
    related = torch.tensor([nuisance.task_related for nuisance in dataset.nuisances])
    return {
        f"urr_{kind}{variant}": values[chosen].nanmean().item() if chosen.any() else math.nan
        for kind, chosen in (("task", related), ("unrelated", ~related))
        for variant, values in rows.items()
    }
