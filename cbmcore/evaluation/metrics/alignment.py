"""How closely a representation follows the concepts: linear CKA and DCI disentanglement."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from cbmcore.runtime.arrays import Array

PENALTIES = (1, 0.8, 0.4, 0.2, 0.1, 1e-2, 1e-3, 1e-4)
_FOLDS = 10


def linear_cka(z: Tensor, concepts: Tensor) -> float:
    """‖ZᵀC‖² / (‖ZᵀZ‖ ‖CᵀC‖) of centred [N, any] matrices: the biased estimator."""
    z, concepts = (values.double() - values.double().mean(0) for values in (z, concepts))
    return ((z.T @ concepts).square().sum() / ((z.T @ z).norm() * (concepts.T @ concepts).norm())).item()


def disentanglement(z: Tensor, concepts: Tensor) -> float:
    """DCI's D (Eastwood and Williams, 2018) of z [N, codes, E]. A vector's code is its first principal component."""
    if concepts.shape[1] < 2:
        return math.nan
    centred = (z - z.mean(0)).transpose(0, 1).double()
    codes = (centred @ torch.linalg.eigh(centred.mT @ centred).eigenvectors[..., -1:])[..., 0].T
    importance = lasso_importance(codes.cpu().numpy(), concepts.double().cpu().numpy())
    totals = importance.sum(0)
    if not totals.any():
        return 0.0
    shares = importance[:, totals > 0] / totals[totals > 0]
    per_code = 1 - torch.special.entr(torch.from_numpy(shares)).sum(0).numpy() / math.log(len(importance))
    return float(per_code @ totals[totals > 0] / totals.sum())


def lasso_importance(codes: Array, factors: Array) -> Array:
    """[factors, codes] |weights| of one Lasso a factor on min-max scaled data, its penalty picked by 10-fold CV.

    This equals a `LassoCV` a factor, but shares each fold's Gram matrix among the factors.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import lasso_path

    codes, factors = ((v - v.min(0)) / np.where(np.ptp(v, axis=0) > 0, np.ptp(v, axis=0), 1) for v in (codes, factors))

    def paths(rows: Array) -> tuple[Array, Array]:
        """Weights [codes, factors, penalties] and intercepts [factors, penalties]."""
        x_mean = codes[rows].mean(0)
        y_mean = factors[rows].mean(0)
        x = np.asfortranarray(codes[rows] - x_mean)
        y = np.ascontiguousarray((factors[rows] - y_mean).T)
        gram = np.ascontiguousarray(x.T @ x)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            options = {"alphas": np.array(PENALTIES), "precompute": gram, "check_input": False, "copy_X": False}
            weights = np.stack(
                [lasso_path(x, factor, Xy=xy, **options)[1] for factor, xy in zip(y, y @ x, strict=True)], 1
            )
        return weights, y_mean[:, None] - np.tensordot(x_mean, weights, 1)

    everything = np.arange(len(codes))
    error = np.zeros((factors.shape[1], len(PENALTIES)))
    for held in np.array_split(np.random.default_rng(0).permutation(everything), min(_FOLDS, len(codes))):
        weights, intercepts = paths(np.delete(everything, held))
        error += ((np.tensordot(codes[held], weights, 1) + intercepts - factors[held, :, None]) ** 2).mean(0)
    return np.abs(paths(everything)[0][:, np.arange(len(error)), error.argmin(1)]).T
