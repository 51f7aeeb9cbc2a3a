"""Finding the few entries of a wide representation that hold a nuisance, which a probe on all of them would miss."""

import torch
from torch import Tensor

_LEVEL = 0.05


def leaking_entries(variants: Tensor, concepts: Tensor, nuisances: Tensor) -> Tensor:
    """[V, Z] whether the nuisances [N, M] explain an entry of z [V, N, Z] beyond the concepts [N, D].

    Each entry gets a partial F-test, at 5% with Bonferroni's correction. It is linear, so it can miss a leak.
    """
    from scipy.special import fdtri

    z = variants.double().cpu()
    nuisances = nuisances.cpu()
    given = _basis(torch.cat([torch.ones(len(nuisances), 1), concepts.cpu()], 1).double())
    indicators = torch.cat([column[:, None] == column.unique() for column in nuisances.T], 1).double()
    added = _basis(indicators - given @ (given.T @ indicators))
    tested = added.shape[1]
    left = len(nuisances) - given.shape[1] - added.shape[1]
    if tested == 0 or left <= 0:
        return torch.zeros_like(variants[:, 0], dtype=torch.bool)

    residuals = z - given @ (given.T @ z)
    explained = (added.T @ residuals).square().sum(1)
    unexplained = (residuals.square().sum(1) - explained).clamp(min=1e-12 * len(nuisances))
    statistic = (explained / tested) / (unexplained / left)
    return (statistic > fdtri(tested, left, 1 - _LEVEL / z.shape[2])).to(variants.device)


def _basis(columns: Tensor) -> Tensor:
    """An orthonormal basis of the columns' span. Class-level concepts and nuisances are far from independent."""
    left, values, _ = torch.linalg.svd(columns, full_matrices=False)
    return left[:, values > 1e-6]
