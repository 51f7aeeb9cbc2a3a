"""Leakage metrics for 112 concepts and 5,800 samples, against one scikit-learn MLP a probe, timed on a sample."""

import math
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.neural_network import MLPClassifier

from benchmarks.harness.measuring import call, seconds
from cbmcore.evaluation.metrics.alignment import disentanglement, linear_cka
from cbmcore.evaluation.metrics.ois import ois, purity_matrices
from cbmcore.evaluation.metrics.urr import ProbeData, Urr, urr

ROWS = 5800
CONCEPTS = 112
NUISANCES = 64


def _data() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """z for train, validation and test rows: concepts of 200 classes, blurred, with per-image nuisances leaking in."""
    torch.manual_seed(0)
    concepts = (torch.rand(200, CONCEPTS) < 0.2).float()[torch.arange(2 * ROWS) % 200]
    nuisances = torch.randint(2, (2 * ROWS, NUISANCES))
    leak = torch.nn.functional.pad(nuisances, (0, CONCEPTS - NUISANCES))
    return 6 * concepts + concepts.roll(1, 1) + 2 * leak + torch.randn_like(concepts), concepts, nuisances


def _urr(z: torch.Tensor, concepts: torch.Tensor, nuisances: torch.Tensor) -> Urr:
    variants = torch.stack([z, z[torch.randperm(len(z))]])
    parts = torch.arange(2 * ROWS).tensor_split([ROWS * 4 // 5, ROWS])
    fit, stop, score = (ProbeData(variants[:, rows], concepts[rows], nuisances[rows]) for rows in parts)
    return urr(fit, stop, score)


def all_four() -> None:
    z, concepts, nuisances = _data()
    test = z[ROWS:, :, None]
    truth = concepts[ROWS:]
    started = time.perf_counter()
    (
        _urr(z, concepts, nuisances),
        linear_cka(test[..., 0], truth),
        disentanglement(test, truth),
        ois(test, truth, truth >= 0),
    )
    print(time.perf_counter() - started)


def run(scratch: Path) -> Iterator[str]:
    _, memory, output = call(all_four)
    yield f"URR, CKA, DCI and OIS together: {float(output):.1f} s, {memory:.2f} GB"

    warnings.simplefilter("ignore")
    z, concepts, nuisances = _data()
    started = time.perf_counter()
    purity = purity_matrices(z[ROWS:, :, None], concepts[ROWS:], concepts[ROWS:] >= 0)[0]
    ratios = _urr(z, concepts, nuisances)
    mine = time.perf_counter() - started

    fit, held = (
        ROWS + part
        for part in torch.randperm(ROWS, generator=torch.Generator().manual_seed(0)).tensor_split([ROWS * 4 // 5])
    )
    z = (z - z[:ROWS].mean(0)) / z[:ROWS].std(0)
    gaps = []
    pair_times = []
    for i, j in [(first, first + step) for first in range(0, CONCEPTS, 14) for step in (0, -1, 7)]:
        probe = MLPClassifier((32,), batch_size=512, max_iter=25, learning_rate_init=1e-2, random_state=0)
        pair_times.append(seconds(lambda: probe.fit(z[fit, i, None], concepts[fit, j])))  # noqa: B023
        gaps.append(
            abs(roc_auc_score(concepts[held, j], probe.predict_proba(z[held, i, None])[:, 1]) - purity[i, j].item())
        )

    theirs = []
    nuisance_times = []
    for column in nuisances.T[:4]:
        started = time.perf_counter()
        losses = []
        for inputs in (concepts, torch.cat([z, concepts], 1)):
            inputs = (inputs - inputs.mean(0)) / inputs.std(0)
            sizes = [math.floor(inputs.shape[1] + share * (2 - inputs.shape[1]) / 3) for share in (1, 2)]
            probe = MLPClassifier(
                sizes, batch_size=256, max_iter=50, early_stopping=True, validation_fraction=0.2, random_state=0
            )
            losses.append(log_loss(column[ROWS:], probe.fit(inputs[:ROWS], column[:ROWS]).predict_proba(inputs[ROWS:])))
        theirs.append((losses[0] - losses[1]) / math.log(2))
        nuisance_times.append(time.perf_counter() - started)
    total = np.median(pair_times) * CONCEPTS**2 + np.median(nuisance_times) * NUISANCES
    yield f"OIS and URR: {mine:.1f} s; scikit-learn, extrapolated: {total:.0f} s ({total / mine:.0f}x)"
    yield (
        f"ROC areas differ by {np.mean(gaps):.3f} on average; URR is {ratios.cross_entropy[0, :4].mean():.3f} here "
        f"and {np.mean(theirs):.3f} there"
    )
