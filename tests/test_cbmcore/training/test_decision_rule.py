"""The calibration of two classes against scikit-learn, and the promised sensitivity in simulation."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import cbmcore
from cbmcore import UserError
from cbmcore.exporting.familiarity import Familiarity
from cbmcore.runtime import device
from cbmcore.training.decision_rule import fit_line
from cbmcore.training.operating_threshold import allowed_misses, check_validation, choose_threshold, positives_needed

from support import screening


@pytest.mark.parametrize("seed", range(40))
def test_the_mean_risk_is_the_rate_and_the_log_loss_is_no_worse(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(8, 400)
    is_ill = np.append(rng.random(rows) < rng.uniform(0.03, 0.6), [True, False])
    separation, scale = rng.choice([-1, 0, 1, 3, 30]), 10 ** rng.uniform(-2, 2)
    margins = scale * (rng.normal(size=rows + 2) + separation * is_ill + rng.normal(0, 2))
    slope, intercept = fit_line(torch.tensor(margins), torch.tensor(is_ill))
    log_odds, signs = slope * margins + intercept, 1 - 2 * is_ill
    assert slope > 0
    assert expit(log_odds).mean() == pytest.approx(is_ill.mean(), abs=1e-6)
    assert np.logaddexp(0, signs * log_odds).mean() <= np.logaddexp(0, signs * margins).mean() + 1e-9


def test_with_many_samples_the_line_is_scikit_learns():
    rng = np.random.default_rng(0)
    margins = rng.normal(0, 6, 20_000)
    is_ill = rng.random(20_000) < expit(0.3 * margins - 2)
    fitted = LogisticRegression(C=np.inf).fit(margins[:, None], is_ill)
    slope, intercept = fit_line(torch.tensor(margins), torch.tensor(is_ill))
    assert (slope, intercept) == pytest.approx((fitted.coef_.item(), fitted.intercept_.item()), rel=0.005)
    assert log_loss(is_ill, expit(slope * margins + intercept)) < log_loss(is_ill, expit(margins)) - 0.3


@pytest.mark.parametrize(("wanted", "positives"), [(0.95, 32), (0.95, 70), (0.9, 20), (0.9, 200), (0.8, 15)])
def test_a_promised_sensitivity_is_kept_four_times_in_five(wanted, positives):
    rng, is_ill = np.random.default_rng(0), torch.arange(positives + 100) < positives
    scores = torch.tensor(rng.normal(size=(1500, positives + 100))) + 2 * is_ill
    thresholds = np.array([choose_threshold(of_one, is_ill, wanted) for of_one in scores])
    assert 0.8 <= (stats.norm.sf(thresholds, 2) >= wanted).mean() < 0.97
    # One more miss would break the promise, so no specificity is given away.
    misses = allowed_misses(positives, wanted)
    assert stats.binom.cdf(misses, positives, 1 - wanted) <= 0.2 < stats.binom.cdf(misses + 1, positives, 1 - wanted)


def test_too_few_positives_are_told_how_many_it_takes(tmp_path):
    assert positives_needed(0.95) == 32
    assert 0.95**32 <= 0.2 < 0.95**31
    screening().to_csv(tmp_path / "t.csv", index=False)
    (warning,) = check_validation(cbmcore.load("table", tmp_path / "t.csv", sensitivity=0.95))
    assert "95% can't be promised. That takes 32 positive cases in validation" in warning
    assert check_validation(cbmcore.load("table", tmp_path / "t.csv", sensitivity=0.9)) == []


def test_bad_input_is_refused_before_training(tmp_path):
    frame, config = screening(400), {"data.name": "table", "model.name": "cbm"}
    split = np.where((frame.label == "benign") & (frame.index < 60), "val", "train")
    frame.assign(split=split).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(UserError, match=r"None of the \d+ validation samples is '<b>melanoma'"):
        cbmcore.train(config, tmp_path / "t.csv")
    with pytest.raises(UserError, match=r"column 'site': '<i>D' is no score"):
        cbmcore.train(config | {"data.comparators": "site"}, tmp_path / "t.csv")


@pytest.mark.parametrize("width", [3, 100])
def test_no_class_is_flagged_much_more_often_than_one_in_200(width):
    def drawn(rng, common, rare):
        classes = torch.arange(common + rare) >= common
        features = torch.tensor(rng.normal(size=(common + rare, width))).float()
        return features * (1 + 0.5 * classes[:, None]) + 6 * classes[:, None] / width**0.25, classes.long()

    flagged = []
    for rng in map(np.random.default_rng, range(20)):
        familiarity = Familiarity.fit(*drawn(rng, 1500, 40), *drawn(rng, 500, 12))
        is_flagged = familiarity.is_unfamiliar(drawn(rng, 500, 500)[0]).float()
        flagged.append([is_flagged[:500].mean(), is_flagged[500:].mean()])
        assert (
            familiarity.is_unfamiliar(torch.tensor(rng.choice([-20.0, 20], (50, width))).float()).float().mean() > 0.6
        )
    assert np.mean(flagged, 0).max() < 0.02


@pytest.mark.parametrize("trained_in", ["bf16", "fp16", "fp32"])
def test_a_cpu_emulates_no_half_precision(trained_in):
    assert device.precision_on(torch.device("cpu"), trained_in) == "fp32"
