"""What each later baseline is for, on data where it must show and on data where it mustn't."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import cbmcore
from cbmcore import Correction
from cbmcore.models.baselines.pcbm import linear_svms, platt_scaling
from cbmcore.models.protocol import Step

from support import model_config

AREA = "correction_auc@random"


def bits_table(folder, annotated, noise, rows=1600):
    """The class is three bits. Features show each through noise, and `annotated` of them are concepts."""
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=(rows, 3))
    frame = pd.DataFrame({f"c{j}": bits[:, j] for j in range(annotated)}).assign(label=bits @ [1, 2, 4])
    features = np.repeat(2 * bits - 1, 4, axis=1) + rng.normal(0, noise, (rows, 12))
    frame.assign(**{f"feature:{j}": features[:, j] for j in range(12)}).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


def trained(name, table, **keys):
    return cbmcore.train(model_config(name, table) | {"train.epochs": 12} | keys, table)


def scores(run):
    return {name: value for (name, _), value in cbmcore.evaluate(run, metrics=[AREA]).items()}


@pytest.mark.parametrize("name", ["hybrid", "pcbm_h"])
def test_a_side_channel_passes_the_ceiling_of_incomplete_concepts(name, tmp_path):
    table = bits_table(tmp_path, annotated=2, noise=1)
    pure = {"hybrid": ("cbm", {"train.mode": "independent"}), "pcbm_h": ("pcbm", {})}[name]
    own = {"model.extra_units": 50} if name == "hybrid" else {}
    assert scores(trained(name, table, **own))["accuracy"] > 0.85
    assert scores(trained(pure[0], table, **pure[1]))["accuracy"] < 0.6  # Two bits of three allow a half.


def test_a_hybrid_heeds_corrections_less_and_gains_nothing_from_complete_concepts(tmp_path):
    table = bits_table(tmp_path, annotated=3, noise=2.5)
    hybrid = scores(trained("hybrid", table, **{"model.extra_units": 50, "model.concept_weight": 0.05}))
    pure = scores(trained("cbm", table, **{"train.mode": "independent"}))
    assert abs(hybrid["accuracy"] - pure["accuracy"]) < 0.04
    assert hybrid["corrected_accuracy"] < pure["corrected_accuracy"] - 0.1


def test_intcem_gains_more_from_corrections_than_cem_unless_there_is_nothing_to_correct(tmp_path):
    gains = []
    for noise in (3, 0.3):
        table = bits_table(tmp_path, annotated=3, noise=noise)
        cem, intcem = (
            scores(trained(name, table, **{"model.random_interventions": 0.0})) for name in ("cem", "intcem")
        )
        gains.append((intcem[AREA] - intcem["accuracy"]) - (cem[AREA] - cem["accuracy"]))
    assert gains[0] > 0.02 > abs(gains[1])


def test_intcems_teacher_picks_the_group_that_raises_the_true_logit_most(table):
    seen = trained("intcem", table, **{"model.head_hidden": 6, "train.epochs": 2}).observe("val")
    model, truth = seen.model, seen.truth
    with torch.no_grad():
        own = model._mix(seen.state, None)[1]
        effects = model._effects(model._mix(seen.state, Correction(truth.concepts, truth.known))[1] - own)
        chosen = model._best_group(own, effects, torch.zeros(len(seen), 2), truth.target)
        masks = [(model.group_of_column == group).expand_as(truth.known) for group in range(2)]
        logits = torch.stack([model.predict(seen.state, Correction(truth.concepts, mask)) for mask in masks], 2)
    assert torch.equal(chosen, logits[torch.arange(len(seen)), truth.target].argmax(1))
    assert len(chosen.unique()) == 2
    plans = [model._plan(Step("joint", 0.5, draw)) for draw in np.linspace(0, 1, 50)]
    assert {plan.rollout for plan in plans} == {0, 1}


def test_mixcem_can_be_corrected_under_noise_where_cem_cannot(tmp_path):
    table, gaps = bits_table(tmp_path, annotated=3, noise=0.5), []
    runs = [trained(name, table, **{"model.concept_weight": 0.1}) for name in ("cem", "mixcem")]
    for shift in (0, 4):
        accuracies = []
        for run in runs:
            inputs, truth = run.feed("test").inputs, run.feed("test").truth
            noisy = inputs + shift * torch.randn(inputs.shape, generator=torch.Generator().manual_seed(0))
            output = run.model.eval().predict(run.model.encode(noisy), Correction(truth.concepts, truth.known))
            accuracies.append((output.argmax(1) == truth.target).float().mean())
        gaps.append(accuracies[1] - accuracies[0])
    assert abs(gaps[0]) < 0.03
    assert gaps[1] > 0.1


def test_mixcems_gate_is_one_less_the_entropy_and_only_its_calibration_sees_validation(table):
    plain, calibrated = (trained("mixcem", table, **{"model.calibration_epochs": epochs}) for epochs in (0, 5))
    states = [run.model.state_dict() for run in (plain, calibrated)]
    assert [name for name in states[0] if not torch.equal(states[0][name], states[1][name])] == ["platt"]
    model, seen = calibrated.model, calibrated.observe("val")
    p = seen.probabilities.double().clamp(1e-12, 1 - 1e-12)[:, None]
    gate = 1 + p * p.log2() + (1 - p) * (1 - p).log2()
    residuals = seen.state[:, 8:].view(len(seen), 8, 8)
    positive, negative = (model.global_vectors + 0.5 * gate * residuals).chunk(2, 1)
    truth = seen.truth.concepts[:, None]
    expected = model.head((truth * positive + (1 - truth) * negative).float())
    torch.testing.assert_close(seen.output(corrected=8), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("c", [0.01, 0.1])
def test_pcbms_machines_and_calibration_are_scikit_learns(c):
    rng = np.random.default_rng(0)
    signs = np.repeat([1, -1], 60)
    points = rng.normal(size=(120, 30)) + 0.4 * signs[:, None] * rng.normal(size=30) + 3
    padded = torch.tensor(np.vstack([points, 100 + points[:9]])).float()
    weights, bias = linear_svms(padded, torch.tensor([*signs, *[0] * 9]).float()[None], c)
    expected = SVC(kernel="linear", C=c).fit(points, signs).decision_function(points)
    found = points @ weights[0].numpy() + bias.item()
    assert np.abs(found - expected).mean() < 0.1 * expected.std()

    truth = rng.random(4000) < 1 / (1 + np.exp(2 - 1.5 * (score := rng.normal(0, 2, 4000))))
    logistic = LogisticRegression(C=1e6).fit(score[:, None], truth)
    fit = platt_scaling(*(torch.tensor(own)[:, None].float() for own in (score, truth)), torch.ones(4000, 1).bool())
    assert fit[:, 0].tolist() == pytest.approx([logistic.coef_.item(), logistic.intercept_.item()], rel=0.02)


def test_probcbms_probabilities_are_those_of_its_samples_and_its_head_leaves_the_concepts_alone(table):
    short, run = (trained("probcbm", table, **{"train.head_epochs": epochs}) for epochs in (1, 5))
    seen, model = run.observe("val"), run.model
    assert torch.equal(seen.probabilities, short.observe("val").probabilities)
    mean, log_variance = model._gaussian(seen.state)
    noise = torch.randn(7, 8, 4)
    z = mean[:, None] + (log_variance / 2).exp()[:, None] * noise
    absent, present = model.anchors / model.anchors.norm(dim=2, keepdim=True)
    expected = (model.concept_scale * ((z - absent).norm(dim=3) - (z - present).norm(dim=3))).sigmoid().mean(1)
    torch.testing.assert_close(model.sampled_probabilities(seen.state, noise), expected, atol=1e-3, rtol=0)


def test_training_with_corrections_makes_minimal_matryoshka_heed_them(tmp_path):
    table, leaky = bits_table(tmp_path, annotated=3, noise=2.5), {"model.ib_weight": 0.01, "model.concept_weight": 0.01}
    plain, taught = (
        scores(trained("minimal_matryoshka", table, **leaky, **{"model.training_corrections": rate})) for rate in (0, 1)
    )
    assert taught[AREA] > plain[AREA] + 0.02


def test_a_users_model_or_dataset_keeps_a_name_that_a_later_release_has_taken(table):
    cbmcore.register_model("hybrid")(type("Mine", (cbmcore.built_in.MODELS["vanilla"],), {}))
    assert (
        type(cbmcore.train({"data.name": "table", "model.name": "hybrid", "train.epochs": 1}, table).model).__name__
        == "Mine"
    )
    cbmcore.register_dataset("wbcatt")(type("Mine", (cbmcore.built_in.SOURCES["spiral"],), {}))
    assert len(cbmcore.load("wbcatt")) == len(cbmcore.load("spiral"))


@pytest.mark.parametrize(("name", "least"), [("matryoshka", 0.97), ("minimal_matryoshka", 0.9)])
def test_by_default_a_small_head_trusts_corrections_among_many_classes(name, least, tmp_path):
    """Seven true concepts tell 128 classes apart, and so do three predicted ones, if their codes hide the class.

    The noisy codes of `minimal_matryoshka` leave it at 92% here, against 6% without corrections in training.
    """
    rng, label = np.random.default_rng(0), np.arange(1536) % 128
    concepts = {f"c{j}": label >> j & 1 for j in range(7)}
    features = rng.normal(size=(128, 48))[label] + rng.normal(0, 0.7, (len(label), 48))
    columns = {"label": [f"class {n}" for n in label]} | concepts | {f"feature:{j}": features[:, j] for j in range(48)}
    table = tmp_path / "table.csv"
    pd.DataFrame(columns).to_csv(table, index=False)

    def corrected(keys):
        config = {"data.name": "table", "model.name": name, "model.nesting": "3-7", "model.concept_weight": 0.1}
        config |= {"train.lr": 0.03, "train.head_lr": 0.1, "train.batch_size": 64}
        return cbmcore.evaluate(cbmcore.train(config | keys, table))["corrected_accuracy", 7]

    assert corrected({}) > least
    assert corrected({"model.training_corrections": 0}) < 0.7
