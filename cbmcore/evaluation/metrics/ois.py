"""The oracle impurity score (Espinosa Zarlenga et al., 2023): OIS = 2 ‖π − π*‖_F / D; lower is better.

π[i, j] is the held-out ROC area of predicting concept j from the representation of concept i, and π* the same
from concept i's true value. Both use one 80/20 split, so that their sampling noise cancels.
"""

import torch
from torch import Tensor

from cbmcore.evaluation.metrics.probes import Probes, standardiser
from cbmcore.evaluation.metrics.ranking import auroc

_HIDDEN = 32
_BATCH = 256
_STEPS = 250
_GROUP = 16


def ois(z: Tensor, concepts: Tensor, known: Tensor, seed: int = 0) -> float:
    """z [N, D, E] against 0/1 concepts [N, D]. A pair whose held-out column is constant counts as no impurity."""
    learnt, oracle = purity_matrices(z, concepts, known, seed)
    return (2 * (learnt - oracle).nan_to_num().norm() / len(learnt)).item()


def purity_matrices(z: Tensor, concepts: Tensor, known: Tensor, seed: int = 0) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    fit, held = torch.randperm(len(z), generator=generator).tensor_split([len(z) * 4 // 5])
    inputs = z.transpose(0, 1)
    mean, std = standardiser(inputs[:, fit], 1)
    inputs = (inputs - mean) / std
    width = concepts.shape[1]
    weight = known.float()
    positive = concepts[held].T > 0.5
    held_known = known[held].T
    batches = fit[torch.randint(len(fit), (_STEPS, min(_BATCH, len(fit))), generator=generator)]
    rates = concepts[fit].sum(0) / weight[fit].sum(0).clamp(min=1)

    learnt = []
    for group in inputs.split(_GROUP):  # A few probes at a time keep their outputs in the CPU's cache.
        probes = Probes(len(group), [z.shape[2], _HIDDEN, width], generator).to(z.device)
        with torch.no_grad():
            probes.weights[1].zero_()
            probes.biases[1].copy_(rates.logit(1e-3))
        optimiser = torch.optim.Adam(probes.parameters(), fused=True)
        for step, index in enumerate(batches):
            optimiser.param_groups[0]["lr"] = 1e-2 * (1 - step / _STEPS)
            optimiser.zero_grad()
            with torch.enable_grad():
                logits = probes(group[:, index])
            # The gradient of the cross-entropy, whose value isn't needed.
            logits.backward(logits.detach().sigmoid().sub_(concepts[index]).mul_(weight[index]))
            optimiser.step()
        with torch.no_grad():
            learnt.append(auroc(probes(group[:, held]).mT, positive, held_known))
    return torch.cat(learnt), _oracle(concepts * weight, weight, fit, held)


def _oracle(present: Tensor, known: Tensor, fit: Tensor, held: Tensor) -> Tensor:
    """The best probe on one bit is a conditional mean, whose ROC area has a closed form."""

    def lift(rows: Tensor) -> Tensor:
        """[i, j] P(c_i | c_j) − P(c_i | not c_j)"""
        ones = present[rows].double()
        absent = (known - present)[rows].double()
        return ones.T @ ones / ones.sum(0) - ones.T @ absent / absent.sum(0)

    return 0.5 + lift(fit).nan_to_num().sign() * lift(held) / 2
