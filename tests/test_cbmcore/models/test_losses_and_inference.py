"""Each model against its own definition."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import optimize, stats
from sklearn.linear_model import LogisticRegression

import cbmcore
from cbmcore import Batch, Correction, Problem, Step, UserError, Variable
from cbmcore.built_in import MODELS
from cbmcore.models.layers.nesting import parse_level_weights, parse_nesting

from support import blobs, model_config

STEP = Step("joint", 0.0, 0.0)


def build(name, concepts=4, **options):
    torch.manual_seed(0)
    variables = concepts if isinstance(concepts, tuple) else tuple(Variable(f"c{j}") for j in range(concepts))
    model = MODELS[name](MODELS[name].Config(**options), Problem(variables, Variable.numbered("y", 3), 5)).eval()
    width = model.columns.width
    batch = Batch(torch.randint(2, (6, width)).float(), torch.ones(6, width, dtype=torch.bool), torch.randint(3, (6,)))
    return model, model.encode(torch.randn(6, 5)).detach(), batch


def test_matryoshka_loss_is_equation_4():
    model, logits, batch = build(
        "matryoshka", nesting="1-2-4", level_weights="3-2-0.5", concept_weight=0.7, training_corrections=0
    )
    terms = model.loss_terms(logits, batch, STEP)
    heads = [model.head.at[str(d)][0] for d in (1, 2, 4)]
    task = sum(
        w * F.cross_entropy(logits[:, : h.in_features] @ h.weight.T + h.bias, batch.target)
        for w, h in zip((3, 2, 0.5), heads, strict=True)
    )
    torch.testing.assert_close(terms["task"], task)
    torch.testing.assert_close(terms["concept"], 0.7 * 4 * F.binary_cross_entropy(logits.sigmoid(), batch.concepts))


def test_the_shared_head_is_a_masked_matrix_at_any_k():
    model, logits, _ = build("matryoshka", nesting="2-4", shared_head=True)
    for k in range(1, 5):
        torch.testing.assert_close(
            model.predict(logits, level=k), logits @ (model.head.first.weight * (torch.arange(4) < k)).T
        )


def test_minimal_prototypes_and_penalty():
    concepts = (Variable("b"), Variable.numbered("k", 3), Variable("x", "continuous"))
    model, mean, batch = build("minimal", concepts, ib_weight=5, prototype_scale=2)
    batch = Batch(*model.columns.encode(torch.tensor([[0, 2, 0.5]] * 5 + [[np.nan] * 3])), batch.target)
    expected = 5 * 0.2 * (mean[:5] - torch.tensor([-2, 0, 0, 2, 1.0])).square().sum() / 6
    torch.testing.assert_close(model.loss_terms(mean, batch, STEP)["bottleneck"], expected)
    assert torch.equal(model.predict(mean), model.head(mean, 5))  # No noise in evaluation.


def test_the_minimal_concept_head_learns_again_from_the_worst_start():
    """ReLU units that start dead get no gradient. From a slope near 0 and a wrong bias, this head recovers."""
    model, _, batch = build("minimal")
    z = 3 * (2 * batch.concepts - 1)
    torch.nn.init.constant_(model.bottleneck.log_slope, -6)
    torch.nn.init.constant_(model.bottleneck.bias, -8)
    assert (model.concept_probabilities(z) < 0.01).all()
    optimiser = torch.optim.Adam(model.bottleneck.parameters(), 0.1)
    for _ in range(200):
        optimiser.zero_grad()
        model.loss_terms(z, batch, STEP)["concept"].backward()
        optimiser.step()
    assert torch.equal(model.concept_probabilities(z) > 0.5, batch.concepts.bool())


def test_a_correction_writes_the_training_mean_and_imbalance_weights_the_positives():
    model, _, _ = build("cbm", 2, correction="mean")
    values = torch.tensor([[1, 0], [0, 0], [0, 0], [np.nan, 0]])
    model.columns.fit(values, balance=True)
    assert model.columns.positive_weight.tolist() == [2, 1]
    model.calibrate(torch.tensor([[5.0, -4], [-1, -4], [-3, -4], [99, -4]]), Batch(*model.columns.encode(values), None))
    assert model.bottleneck.write(torch.tensor([[0.0, 0], [1, 1]]), model.columns).tolist() == [[-2, -4], [5, 4]]


def test_sequential_training_keeps_the_task_out_of_the_encoder(table):
    config = model_config("cbm", table) | {"train.mode": "sequential", "train.epochs": 2}
    first, second = (cbmcore.train(config | {"train.head_epochs": n}, table).model for n in (1, 3))
    assert torch.equal(first.encoder[1].weight, second.encoder[1].weight)
    assert not torch.equal(first.head.at["8"][0].weight, second.head.at["8"][0].weight)


def test_nesting_labels():
    assert parse_nesting("geometric:8:2", 112) == parse_nesting("8-16-32-64-K", 112) == parse_nesting("auto", 112)
    assert all(parse_nesting("auto", k)[-1] == k for k in range(1, 50))
    assert parse_level_weights("power:1", (1, 3)) == [0.5, 1.5]
    with pytest.raises(UserError, match="Try 8-16-32"):
        parse_nesting("8-16-64", 32)


def test_no_task_gradient_reaches_the_hard_cbms_encoder(table):
    config = model_config("hard", table) | {"train.epochs": 2}
    first, second = (cbmcore.train(config | {"train.head_epochs": n}, table).model for n in (1, 3))
    assert torch.equal(first.encoder[1].weight, second.encoder[1].weight)
    model, logits, batch = build("hard")
    loss = model.loss_terms(logits, batch, Step("independent", 0, 0))["task"]
    torch.testing.assert_close(loss, F.cross_entropy(model.head(batch.concepts), batch.target))


def test_hard_bits_average_to_the_exact_sum():
    model, logits, _ = build("hard", samples=20_000)
    every = torch.tensor(list(itertools.product([0.0, 1], repeat=4)))
    chances = torch.where(every.bool(), logits[:, None].sigmoid(), 1 - logits[:, None].sigmoid()).prod(2)
    torch.testing.assert_close(model.predict(logits).exp(), chances @ model.head(every).softmax(1), atol=0.005, rtol=0)


def test_cem_mixes_two_embeddings_with_one_scorer_and_randint_corrects_them():
    model, state, batch = build("cem", embedding_size=3, random_interventions=1)
    positive, negative = state[:, 4:].view(6, 2, 3, 4).transpose(2, 3).unbind(1)
    p = model.scorer(torch.cat([positive, negative], 2)).sigmoid()
    torch.testing.assert_close(model.representation(state), p * positive + (1 - p) * negative)
    corrected = model.predict(state, Correction(batch.concepts, batch.known))
    torch.testing.assert_close(model.loss_terms(state, batch, STEP)["task"], F.cross_entropy(corrected, batch.target))


def test_ecbm_losses_equal_those_of_the_written_out_energies():
    model, state, batch = build("ecbm", energy_width=7)
    to_class, to_concept = state.chunk(2, 1)

    def energy(activation, embedding, read_out):
        return ((activation + activation * F.normalize(embedding, dim=-1)).relu() * read_out).sum(-1)

    terms = model.loss_terms(state, batch, STEP)
    torch.testing.assert_close(
        terms["task"],
        3 * F.cross_entropy(-energy(to_class[:, None], model.classes, model.head.weight[0]), batch.target),
    )
    states = energy(to_concept[:, None, None], model.states, model.head.weight[2:, None])
    torch.testing.assert_close(terms["concept"], 4 * F.cross_entropy(-states.transpose(1, 2), batch.concepts.long()))
    base, shift = model.mixer()
    chosen = model.states[torch.arange(4), batch.concepts.long()].flatten(1)
    torch.testing.assert_close(base + batch.concepts @ shift, model.combine(chosen))


@pytest.mark.parametrize("is_corrected", [False, True])
def test_ecbm_scores_each_class_by_its_written_out_energy_at_the_inferred_concepts(is_corrected):
    model, state, batch = build("ecbm", energy_width=7)
    correction = Correction(batch.concepts, (torch.arange(4) < 2).expand(6, 4)) if is_corrected else None
    class_logits, concept_logits = model.infer(state, correction)

    def energy(activation, read_out):
        activation = activation[:, None]
        return ((activation + activation * F.normalize(model.classes, dim=-1)).relu() * read_out).sum(-1)

    present = (2 * concept_logits).sigmoid()[..., None]
    mixed = (1 - present) * model.states[:, 0] + present * model.states[:, 1]
    from_concepts = energy(model.combine(mixed.flatten(1)), model.head.weight[1])
    from_image = energy(state.chunk(2, 1)[0], model.head.weight[0])
    expected = from_concepts if is_corrected else from_image + 0.01 * from_concepts
    torch.testing.assert_close(class_logits.log_softmax(1), (-expected).log_softmax(1))


def test_an_ecbm_correction_reaches_a_correlated_concept(table):
    run = cbmcore.train(model_config("ecbm", table), table)
    seen, (first, copy) = run.observe("test"), (run.order.tolist().index(j) for j in (0, 3))
    mask = (torch.arange(8) == first).expand(len(seen), 8)
    absent, present = (
        run.model.infer(seen.state, Correction(torch.full(mask.shape, v), mask))[1][:, copy] for v in (0.0, 1.0)
    )
    assert (present - absent).mean() > 0.05


def test_arcbm_importance_weights_give_the_exact_conditional():
    model, state, batch = build("arcbm", samples=20_000, concept_hidden=6)
    model.from_concepts.data *= 8
    model.head[0].weight.data *= 5
    every = torch.tensor(list(itertools.product([0.0, 1], repeat=4)))
    mask = torch.tensor([False, False, True, True]).expand(6, 4)
    with torch.no_grad():
        sampled = model.predict(state, Correction(batch.concepts, mask)).exp()
        for row, truth, result in zip(state, batch.concepts, sampled, strict=True):
            joint = (model.conditional_logits(row.expand(16, -1), every) * (2 * every - 1)).sigmoid().prod(1)
            joint *= (every[:, 2:] == truth[2:]).all(1)
            torch.testing.assert_close(result, joint / joint.sum() @ model.head(every).softmax(1), atol=0.015, rtol=0)


def test_arcbm_redraws_a_few_particles_at_a_time_as_it_would_draw_all_anew(monkeypatch):
    model, state, batch = build("arcbm", 6)
    model.from_concepts.data *= 8
    turn = torch.rand(6, 6, generator=torch.Generator().manual_seed(0)).argsort(1)
    anew = [model.predict(state, Correction(batch.concepts, turn < k)) for k in range(7)]
    monkeypatch.setattr("cbmcore.models.baselines.arcbm._PARTICLES_IN_CACHE", 7)
    torch.testing.assert_close(list(model.predict_along(state, batch.concepts, turn, 6)), anew)


def test_arcbms_z_does_not_saturate():
    """The first concept depends on no other, so its marginal logit is its conditional one."""
    model, state, batch = build("arcbm")
    model.bias.data[0] = 40
    torch.testing.assert_close(
        model.representation(state)[:, 0, 0], model.conditional_logits(state, batch.concepts)[:, 0]
    )


@pytest.mark.parametrize("corrected", [[2], [4, 0], [1, 3, 4, 5]])
def test_scbm_conditions_as_the_closed_form_at_the_point_that_slsqp_finds(corrected):
    model, mean, batch = build("scbm", 6, covariance="global")
    torch.nn.init.normal_(model.entries, std=0.5)
    turn = torch.ones(6, 6, dtype=torch.long).index_fill(1, torch.tensor(corrected), 0)
    means, factor, fixed = model.conditionals(mean, batch.concepts, turn, range(1, 2))
    moved, factor = means[:, 0].double().numpy(), (factor * ~fixed).double().numpy()
    lower = model.gaussian(mean)[1][0].detach().double().numpy()
    sigma, rest = lower @ lower.T, [j for j in range(6) if j not in corrected]
    inner, cross = np.linalg.inv(sigma[np.ix_(corrected, corrected)]), sigma[np.ix_(rest, corrected)]
    for mu, truth, eta, own in zip(mean.numpy(), batch.concepts.numpy(), moved, factor, strict=True):
        shift, sign, limit = (eta - mu)[corrected], 2 * truth[corrected] - 1, stats.chi2.ppf(0.99, len(corrected))
        np.testing.assert_allclose(eta[rest], mu[rest] + cross @ inner @ shift, atol=1e-3)
        np.testing.assert_allclose(
            (own @ own.T)[np.ix_(rest, rest)], sigma[np.ix_(rest, rest)] - cross @ inner @ cross.T, atol=1e-4
        )

        def loss(shift, mu=mu, sign=sign):
            return np.logaddexp(0, -sign * (mu[corrected] + shift)).sum()

        limits = [{"type": "ineq", "fun": lambda d, s=sign, r=limit: np.append(s * d, r - d @ inner @ d)}]
        best = optimize.minimize(loss, 0.01 * sign.astype(float), method="SLSQP", constraints=limits)
        assert shift @ inner @ shift == pytest.approx(limit, rel=1e-3)
        assert loss(shift) == pytest.approx(best.fun, rel=0.02)


def test_scbm_penalises_the_off_diagonal_precision():
    model, state, batch = build("scbm", samples=3)
    torch.nn.init.normal_(model.entries, std=0.3)
    factor = model.gaussian(state)[1]
    expected = torch.linalg.inv(factor @ factor.mT)[:, ~torch.eye(4, dtype=torch.bool)].abs().mean()
    torch.testing.assert_close(model.loss_terms(state, batch, STEP)["precision"], expected)


def test_label_free_filters_phrases_and_solves_the_elastic_net(table):
    run = cbmcore.train(
        model_config("label_free", table)
        | {
            "model.sparsity": 0.03,
            "train.epochs": 300,
            "train.batch_size": 999,
            "train.schedule": "constant",
            "train.lr": 1,
        },
        table,
    )
    # Phrase 12 is noise that the features can't predict, and phrase 13 matches no image.
    assert run.model.projection.any(0).tolist() == [True] * 12 + [False] * 2
    seen = run.observe("train")
    saga = LogisticRegression(C=1 / (0.03 * len(seen)), l1_ratio=0.99, solver="saga", tol=1e-6, max_iter=5000).fit(
        seen.state, seen.truth.target
    )
    np.testing.assert_allclose(run.model.head.weight.detach(), saga.coef_, atol=0.06)
    assert (run.model.head.weight == 0).float().mean() > 0.5


def test_the_sparse_l1_variant_shrinks_the_concept_layer(table):
    config = model_config("sparse", table) | {"model.variant": "l1", "train.epochs": 15}
    loose, tight = (
        cbmcore.train(config | {"model.sparsity": s}, table).model.concept_layer.weight.abs().sum() for s in (0, 3)
    )
    assert tight < loose / 2


def test_the_clip_models_run_from_phrases(generated):
    keys = {"model.phrases": str(generated("cifar10") / "cifar10_filtered.txt"), "model.clip": str(generated("clip"))}
    config = {
        "data.name": "cub",
        "model.name": "sparse",
        "backbone.pretrained": False,
        "backbone.image_size": 32,
        "train.epochs": 1,
    }
    assert cbmcore.train(config | keys, generated("cub")).observe("test").representation.shape == (24, 143, 1)


def test_one_random_level_a_step_has_the_task_loss_of_all_levels_in_expectation():
    options = {"nesting": "1-2-4", "level_weights": "3-2-0.5", "training_corrections": 0}
    every, logits, batch = build("matryoshka", **options)
    random, _, _ = build("matryoshka", level_sampling="random", **options)
    drawn = [random.loss_terms(logits, batch, Step("joint", 0, draw))["task"] for draw in (0.1, 0.5, 0.9)]
    torch.testing.assert_close(sum(drawn) / 3, every.loss_terms(logits, batch, STEP)["task"])


@pytest.mark.parametrize("name", ["cbm", "minimal", "hard", "cem", "ecbm", "arcbm", "scbm"])
def test_balancing_changes_the_loss_and_leaves_probabilities_calibrated(name, tmp_path):
    """The inputs say nothing of a concept that holds one time in ten. Shifted by ln 9, its probability would be 0.5."""
    rng = np.random.default_rng(0)
    frame = blobs().assign(rare=(rng.random(600) < 0.1).astype(int))
    file = tmp_path / "table.csv"
    frame.to_csv(file, index=False)
    plain, balanced = (
        cbmcore.train(model_config(name, file) | {"train.balance_concepts": on}, file) for on in (False, True)
    )
    seen, column = balanced.observe("test"), balanced.order.tolist().index(8)
    assert 0.02 < seen.probabilities[:, column].mean() < 0.22
    assert not torch.allclose(plain.observe("test").probabilities, seen.probabilities, atol=1e-3)


def test_the_two_scopes_of_balancing_are_the_written_out_losses():
    model, logits, batch = build("cbm", 2)
    values = torch.tensor([[1.0, 0], [0, 1], [0, 0], [0, 1]])
    truth, r = batch.concepts, torch.tensor([3.0, 1])
    model.columns.fit(values, True, "both")
    plain = F.binary_cross_entropy_with_logits(logits, truth, reduction="none")
    torch.testing.assert_close(model.columns.loss(logits, truth, batch.known), (r * plain).mean(0).sum())
    model.columns.fit(values, True, "positives")
    p = (logits + r.log()).sigmoid()
    expected = -(r * truth * p.log() + (1 - truth) * (1 - p).log()).mean(0).sum()
    torch.testing.assert_close(model.columns.loss(logits, truth, batch.known), expected)


@pytest.mark.parametrize("name", ["vanilla", "cbm", "minimal", "hard", "cem", "ecbm", "arcbm", "scbm"])
def test_every_model_of_the_minimal_paper_can_have_its_hidden_layer(name):
    model, state, batch = build(name, encoder_hidden=37)
    assert [tuple(p.shape) for p in model.parameters() if p.ndim == 2 and p.shape[1] == 5] == [(37, 5)]
    assert model.predict(state, Correction(batch.concepts, batch.known)).shape == (6, 3)
