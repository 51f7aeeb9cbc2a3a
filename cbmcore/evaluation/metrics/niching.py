"""The niche impurity score (Espinosa Zarlenga et al., 2023). Lower is purer, and chance gives 0.475.

One MLP predicts all concepts from all codes. At a threshold β, a concept's niche is the codes whose correlation with it
exceeds β in size. NIS is the held-out ROC area without the niche, integrated over β from 0 to 0.95. This follows the
definition. The authors' code for vectors scores the niche itself, so its published values differ.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from cbmcore.evaluation.metrics.leakage import filled, sample_of
from cbmcore.evaluation.metrics.probes import Probes, standardiser
from cbmcore.evaluation.metrics.ranking import auroc
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed

_HIDDEN = 20
_BATCH = 256
_STEPS = 1000
_THRESHOLD_STEP = 0.05


def nis(z: Tensor, concepts: Tensor, known: Tensor, seed: int = 0) -> float:
    """z [N, D, E] against 0/1 concepts [N, J]. Concepts that are constant on the held-out fifth are left out."""
    generator = torch.Generator().manual_seed(seed)
    fit, held = torch.randperm(len(z), generator=generator).tensor_split([len(z) * 4 // 5])
    mean, std = standardiser(z[fit], 0)
    z = (z - mean) / std
    mean, std = standardiser(concepts[fit], 0)
    correlation = torch.einsum("nde,nj->jde", z[fit], (concepts[fit] - mean) / std).abs().amax(2) / (len(fit) - 1)
    probe = _trained(z[fit].flatten(1), concepts[fit], known[fit], generator)
    first, second, last = [weight[0] for weight in probe.weights]
    biases = [bias[0] for bias in probe.biases]
    from_each = torch.einsum("nde,deh->dnh", z[held], first.unflatten(0, z.shape[1:]))

    areas = []
    for threshold in (_THRESHOLD_STEP * i for i in range(20)):
        hidden = torch.einsum("jd,dnh->jnh", (correlation <= threshold).float(), from_each) + biases[0]
        scores = torch.einsum("jnh,hj->jn", (hidden.relu() @ second + biases[1]).relu(), last)
        areas.append(auroc(scores.round(decimals=5), concepts[held].T > 0.5, known[held].T).nanmean())
    return torch.trapezoid(torch.stack(areas), dx=_THRESHOLD_STEP).item()


def _trained(inputs: Tensor, concepts: Tensor, known: Tensor, generator: torch.Generator) -> Probes:
    probe = Probes(1, [inputs.shape[1], _HIDDEN, _HIDDEN, concepts.shape[1]], generator).to(inputs.device)
    optimiser = torch.optim.Adam(probe.parameters(), 3e-3, fused=True)
    for rows in torch.randint(len(inputs), (_STEPS, _BATCH), generator=generator):
        optimiser.zero_grad()
        with torch.enable_grad():
            logits = probe(inputs[rows][None])[0]
        logits.backward((logits.detach().sigmoid() - concepts[rows]) * known[rows])
        optimiser.step()
    return probe.requires_grad_(False)


def _nis(seen: Observed, _: Context) -> Iterator[Measurement]:
    """The floor is the true concepts' own score, which is above chance where they are correlated."""
    seen = sample_of(seen)
    known = seen.truth.known & ~seen.model.columns.continuous
    for name, z in (("nis", seen.representation), ("nis_floor", filled(seen)[..., None])):
        yield Measurement(name, len(seen.order), nis(z, seen.truth.concepts * known, known, seen.seed))


_NEEDS = (Need.CONCEPT_CODES, Need.DISCRETE_CONCEPTS)
NIS = Part(
    "nis",
    _nis,
    (
        MetricSpec("nis", "nis", higher_is_better=False, needs=_NEEDS),
        MetricSpec("nis_floor", "nis", higher_is_better=False, needs=_NEEDS, is_objective=False),
    ),
    _NEEDS,
    reads_representation=True,
)
