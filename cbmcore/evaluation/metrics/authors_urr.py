"""URR as the Minimal CBM paper's code estimates it, which is the only URR to set beside its published values.

For each nuisance, one scikit-learn MLP reads the true concepts and one reads [z, c]. They are fitted on train without
a validation stop, and compared by the entropy of their own test predictions. No test label enters, so an overconfident
probe counts as leakage, even on pure noise.
"""

import math
import warnings

import numpy as np
import torch

from cbmcore.runtime.arrays import Array
from cbmcore.runtime.progress import PULSE


def authors_urr(z: tuple[Array, Array], concepts: tuple[Array, Array], nuisances: Array) -> Array:
    """Return the URR of each nuisance [M], or NaN for a constant one.

    The pairs hold train and test. `nuisances` [N, M] is train's, with −1 where unknown.
    """
    both = np.hstack([z[0], concepts[0]]), np.hstack([z[1], concepts[1]])
    ratios = []
    for nuisance in nuisances.T:
        PULSE.beat()
        counts = np.bincount(nuisance[nuisance >= 0])
        if np.count_nonzero(counts) < 2:
            ratios.append(math.nan)
            continue
        entropy = float(_entropies(counts / counts.sum()))
        ratios.append((_predictive_entropy(*concepts, nuisance) - _predictive_entropy(*both, nuisance)) / entropy)
    return np.array(ratios)


def _predictive_entropy(train: Array, test: Array, nuisance: Array) -> float:
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    known = nuisance >= 0
    inputs = train.shape[1]
    classes = len(np.unique(nuisance[known]))
    widths = [math.floor(inputs + layer * (classes - inputs) / 3) for layer in (1, 2)]
    probe = make_pipeline(StandardScaler(), MLPClassifier(widths, batch_size=256, max_iter=50, random_state=42))
    with warnings.catch_warnings(action="ignore"):  # It warns that 50 epochs are too few, and of small data.
        probabilities = probe.fit(train[known], nuisance[known]).predict_proba(test)
    return float(_entropies(np.where(probabilities == 0, 1e-6, probabilities)).mean())


def _entropies(probabilities: Array) -> Array:
    """Return the entropy in nats of each distribution along the last axis."""
    return torch.special.entr(torch.from_numpy(probabilities)).sum(-1).numpy()
