import math

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.linear_model import LassoCV
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import KernelCenterer, minmax_scale

from cbmcore.evaluation.metrics.alignment import PENALTIES, disentanglement, lasso_importance, linear_cka
from cbmcore.evaluation.metrics.authors_urr import authors_urr
from cbmcore.evaluation.metrics.calibration import brier, calibration_error
from cbmcore.evaluation.metrics.ois import ois, purity_matrices
from cbmcore.evaluation.metrics.ranking import auroc
from cbmcore.evaluation.metrics.screen import leaking_entries
from cbmcore.evaluation.metrics.task import macro_f1
from cbmcore.evaluation.metrics.urr import ProbeData, urr


@pytest.fixture
def concepts():
    torch.manual_seed(0)
    bits = (torch.rand(3000, 6) < 0.5).float()
    bits[:, 1] = torch.where(torch.rand(3000) < 0.7, bits[:, 0], bits[:, 1])
    return bits


def rotated(values):
    return values @ torch.linalg.qr(torch.randn(values.shape[1], values.shape[1])).Q


def run_urr(z, concepts, nuisances):
    variants = torch.stack([z, z[torch.randperm(len(z))]])
    return urr(
        *(
            ProbeData(variants[:, rows], concepts[rows], nuisances[rows])
            for rows in torch.arange(len(z)).tensor_split([1500, 2000])
        )
    )


@pytest.mark.parametrize("seed", range(3))
def test_simple_measures_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, guess = rng.integers(5, size=60), rng.integers(1, 6, size=60)
    assert macro_f1(torch.tensor(guess), torch.tensor(truth), 8).value == pytest.approx(
        metrics.f1_score(truth, guess, average="macro")
    )
    scores, positive, known = rng.integers(8, size=60) / 8, truth > 2, guess > 1
    assert auroc(*map(torch.tensor, (scores, positive, known))) == pytest.approx(
        metrics.roc_auc_score(positive[known], scores[known])
    )
    assert brier(torch.tensor(scores)[:, None], torch.tensor(positive * 1.0)[:, None]) == pytest.approx(
        2 * metrics.brier_score_loss(positive, scores)
    )


def test_calibration_error():
    confidence, right = torch.tensor([0.9] * 10 + [0.62] * 10), torch.tensor([True] * 7 + [False] * 3 + [True] * 10)
    assert calibration_error(confidence, right) == pytest.approx((0.2 + 0.38) / 2)


def test_urr_of_planted_absent_and_constant_nuisances(concepts):
    planted, absent = torch.randint(3, (2, 3000))
    nuisances = torch.stack([planted, absent, torch.zeros_like(absent), concepts[:, 0].long()], 1)
    result = run_urr(concepts + 0.2 * planted[:, None], concepts, nuisances)
    (measured, floor), (by_entropy, _) = result.cross_entropy, result.predictive_entropy
    assert result.cap[[0, 1, 3]].tolist() == pytest.approx([1, 1, 0], abs=0.02)
    assert measured[0] > 0.95
    assert by_entropy[0] > 0.9
    assert measured[[1, 3]].abs().max() < 0.03  # The last is a concept, so z adds nothing to it.
    assert measured[2].isnan()
    assert floor[[0, 1, 3]].abs().max() < 0.03
    assert run_urr(concepts, concepts, nuisances).cross_entropy[0, :2].abs().max() < 0.02


@pytest.mark.parametrize("leaks", [False, True])
def test_urr_of_a_wide_z_with_outliers_equals_its_closed_form(leaks):
    """Pairs of classes share their concepts, and z may tell the two apart."""
    torch.manual_seed(0)
    label, table = torch.arange(2600) % 20, torch.randint(2, (20, 8))
    concepts, z = (torch.rand(10, 12) < 0.5).float()[label // 2], torch.randn(2600, 200)
    z += leaks * torch.randn(20, 200)[label]
    z[2000::50, 1] = 1e4

    def entropy(share):
        return torch.special.entr(share) + torch.special.entr(1 - share)

    left = entropy(table.float().view(10, 2, 8).mean(1)).mean(0) / entropy(table.float().mean(0))
    measured, floor = run_urr(z, concepts, table[label]).cross_entropy.mean(1).tolist()
    assert (measured, floor) == pytest.approx((leaks * left.mean().item(), 0), abs=0.05)


def test_urr_of_a_noisy_copy_equals_scikit_learn(concepts):
    nuisance = torch.randint(2, (3000,))
    z = rotated(torch.cat([concepts, (nuisance + 0.5 * torch.randn(3000))[:, None]], 1))

    def loss(inputs):
        probe = MLPClassifier((16,), learning_rate_init=0.01, max_iter=300, random_state=0).fit(
            inputs[:1500], nuisance[:1500]
        )
        return metrics.log_loss(nuisance[2000:], probe.predict_proba(inputs[2000:]))

    expected = (loss(concepts) - loss(torch.cat([z, concepts], 1))) / math.log(2)
    assert run_urr(z, concepts, nuisance[:, None]).cross_entropy[0, 0] == pytest.approx(expected, abs=0.05)


def test_the_screen_finds_a_leak_in_one_entry_of_200_and_none_in_noise(concepts):
    nuisance, z = torch.randint(2, (3000, 1)), torch.randn(3000, 200)
    z[:, 3] += 5 * concepts[:, 0]
    assert not leaking_entries(z[None], concepts, nuisance).any()
    z[:, 7] = nuisance[:, 0] + 0.43 * torch.randn(3000)
    assert leaking_entries(z[None], concepts, nuisance).nonzero().tolist() == [[0, 7]]
    best_logits = (z[2000:, 7] - 0.5) / 0.43**2
    truth = 1 - metrics.log_loss(nuisance[2000:], best_logits.sigmoid()) / math.log(2)
    assert run_urr(z, concepts, nuisance).cross_entropy[0, 0] == pytest.approx(truth, abs=0.04)
    assert truth > 0.55


def test_the_authors_estimator_finds_a_leak_and_unlike_ours_also_one_in_noise(concepts):
    nuisance, noise = torch.randint(2, (3000, 1)), torch.randn(3000, 80)

    def theirs(z):
        split = [(values[:1500].numpy(), values[2000:].numpy()) for values in (z, concepts)]
        return authors_urr(*split, torch.cat([nuisance, 0 * nuisance], 1)[:1500].numpy())

    assert theirs(nuisance + 0.05 * noise[:, :20])[0] > 0.9
    assert np.isnan(theirs(concepts)[1])
    assert abs(theirs(concepts)[0]) < 0.02
    assert theirs(noise)[0] > 0.25
    assert abs(run_urr(noise, concepts, nuisance).cross_entropy[0, 0]) < 0.02


def test_cka(concepts):
    assert linear_cka(5 * rotated(concepts) + 1, concepts) == pytest.approx(1)
    z = concepts[:200] + torch.randn(200, 6)
    first, second = (
        KernelCenterer().fit_transform(metrics.pairwise.linear_kernel(v.double())) for v in (z, concepts[:200])
    )
    assert linear_cka(z, concepts[:200]) == pytest.approx(
        (first * second).sum() / np.linalg.norm(first) / np.linalg.norm(second)
    )


def test_disentanglement(concepts):
    with_a_dead_code = torch.cat([torch.zeros(3000, 1), concepts], 1)
    assert disentanglement(with_a_dead_code[..., None], concepts) > 0.98
    assert disentanglement(concepts[..., None] * torch.randn(6, 4), concepts) > 0.98
    assert disentanglement(rotated(concepts)[..., None], concepts) < 0.3


def test_lasso_importance_equals_lasso_cv(concepts):
    factors = concepts[:300].double().numpy()
    codes = minmax_scale(factors + np.random.default_rng(0).normal(0, 0.5, factors.shape))
    held = np.array_split(np.random.default_rng(0).permutation(300), 10)
    folds = [(np.delete(np.arange(300), rows), rows) for rows in held]
    expected = [np.abs(LassoCV(alphas=PENALTIES, cv=folds).fit(codes, factor).coef_) for factor in factors.T]
    np.testing.assert_allclose(lasso_importance(codes, factors), expected, atol=1e-3)


def test_ois(concepts):
    known = torch.ones_like(concepts, dtype=torch.bool)
    assert ois(concepts[..., None], concepts, known) < 0.02
    assert ois(rotated(concepts)[..., None], concepts, known) > 0.25
    # Every vector holds all concepts, so π is 1 wherever π* is about 1/2.
    independent = concepts[:, 1:]
    assert ois(independent[:, None].expand(-1, 5, -1), independent, known[:, 1:]) == pytest.approx(
        math.sqrt(20) / 5, abs=0.03
    )


def test_purity_equals_scikit_learn(concepts):
    z = concepts + 0.6 * concepts.roll(2, 1) + 0.3 * torch.randn(3000, 6)
    learnt, oracle = purity_matrices(z[..., None], concepts, torch.ones_like(concepts, dtype=torch.bool))
    fit, held = torch.randperm(3000, generator=torch.Generator().manual_seed(0)).tensor_split([2400])
    for ours, inputs, i, j in [(learnt, z, 2, 0), (learnt, z, 3, 3), (oracle, concepts, 0, 1)]:
        probe = MLPClassifier((32,), learning_rate_init=0.01, random_state=0).fit(
            inputs[fit, i : i + 1], concepts[fit, j]
        )
        assert ours[i, j] == pytest.approx(
            metrics.roc_auc_score(concepts[held, j], probe.predict_proba(inputs[held, i : i + 1])[:, 1]), abs=0.02
        )
