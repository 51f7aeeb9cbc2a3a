"""The evidence model and the policy `information`, against sums over every outcome."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import entropy

import cbmcore
from cbmcore import Batch, Correction, Problem, Step, UserError, Variable
from cbmcore.built_in import MODELS
from cbmcore.evaluation.curves.interventions import PolicyTuning, Simulation
from cbmcore.evaluation.policies.information import INFORMATION, InformationScorer
from cbmcore.evaluation.policies.situation import Situation

from support import blobs, model_config

CONCEPTS = (Variable("a"), Variable.numbered("b", 3), Variable("c"))
SIZES, NONE = (2, 3, 2), [np.nan] * 3


def random_model(concepts=CONCEPTS, scale=1.0, **options):
    torch.manual_seed(0)
    kind = MODELS["evidence"]
    model = kind(kind.Config(encoder_hidden=0, **options), Problem(concepts, Variable.numbered("y", 4), 5)).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(0, scale)
    return model, model.encode(torch.randn(2, 5))


def told(model, *values):
    return Correction(*model.columns.encode(torch.tensor(values, dtype=torch.float)))


def enumerated(model, state):
    """p(c₀, c₁, c₂, y | x) of one sample, from the definition."""
    logits, side = state[:7].double().split(SIZES), state[7:].double() * model.config.side_channel
    joint = np.zeros((*SIZES, 4))
    for values in product(*map(range, SIZES)):
        weight = (model.prior + side).exp()
        for value, of_input, table in zip(values, logits, model.table.split(SIZES), strict=True):
            weight = weight * of_input.softmax(0)[value] * table.softmax(0)[value]
        joint[values] = weight
    return joint / joint.sum()


def heard(joint, concept, answer, error):
    """The joint distribution times the chance of this answer."""
    chances = np.where(np.arange(SIZES[concept]) == answer, 1 - error, error / (SIZES[concept] - 1))
    return joint * np.expand_dims(chances, [axis for axis in range(4) if axis != concept])


def classes(joint):
    return joint.sum((0, 1, 2)) / joint.sum()


@pytest.mark.parametrize(("error", "side_channel"), list(product([0, 0.1], [True, False])))
def test_the_closed_forms_are_the_sums_over_every_outcome(error, side_channel):
    model, state = random_model(expert_error=error, side_channel=side_channel)
    for answers in product(*([np.nan, *range(size)] for size in SIZES)):
        joint = enumerated(model, state[0])
        for concept, answer in enumerate(answers):
            joint = joint if np.isnan(answer) else heard(joint, concept, answer, error)
        correction = told(model, answers)
        np.testing.assert_allclose(model.predict(state[:1], correction).exp()[0], classes(joint), atol=1e-5)
        if np.isnan(answers[1]):
            expected = joint.sum((0, 2, 3)) / joint.sum()
            np.testing.assert_allclose(model.probabilities_after(state[:1], correction)[0, 1:4], expected, atol=1e-5)


@pytest.mark.parametrize("units", [(0, 1, 2), (0, 1, 1)])
def test_a_questions_score_is_the_mutual_information_of_answer_and_class_for_each_unit_of_cost(units):
    model, state = random_model(expert_error=0.1)
    values, costs = torch.tensor([[1, np.nan, np.nan]]), torch.tensor([1.0, 2, 5])
    situation = Situation(model, state[:1], values, torch.tensor(units), torch.Generator(), costs=costs)
    scores, joint = (
        InformationScorer(situation)(situation, ~values.isnan())[0],
        heard(enumerated(model, state[0]), 0, 1, 0.1),
    )
    for concept in (1, 2):
        members, expected = [j for j in range(3) if units[j] == units[concept]], entropy(classes(joint))
        for answers in product(*(range(SIZES[j]) for j in members)):
            after = joint
            for j, answer in zip(members, answers, strict=True):
                after = heard(after, j, answer, 0.1)
            expected -= after.sum() / joint.sum() * entropy(classes(after))
        assert scores[concept].item() == pytest.approx(expected / costs[members].sum().item(), abs=1e-5)


def test_the_loss_merges_concepts_without_changing_the_class_probabilities():
    concepts = (*(Variable(f"c{j}") for j in range(11)), *(Variable.numbered(f"v{j}", 3 + j // 3) for j in range(7)))
    model, state = random_model(concepts[::-1], side_channel=False)
    unknown = told(model, *[[np.nan] * 18] * 2)
    terms = model.loss_terms(state, Batch(*unknown, torch.tensor([1, 3])), Step("joint", 0, 0))
    torch.testing.assert_close(terms["shut"], F.cross_entropy(model.predict(state), torch.tensor([1, 3])))


def test_its_size_follows_the_sum_of_the_concepts_widths():
    model, state = random_model((*(Variable(f"c{j}") for j in range(400)), Variable.numbered("wide", 200)))
    assert state.shape == (2, 1000 + 4)
    assert model.answer_chances(state).shape == (2, 1000, 4)


def test_corrections_commute():
    model, state = random_model(expert_error=0.05)
    values, turns = (
        told(model, [1, 2, 0], [0, 1, 1]).values,
        torch.tensor([[0, 1, 1, 1, 2], [2, 0, 0, 0, 1], [1, 2, 2, 2, 0]]),
    )
    first, *others = (list(model.predict_along(state, values, turn.expand(2, -1), 3)) for turn in turns)
    for other in others:
        assert not torch.allclose(other[1], first[1])
        torch.testing.assert_close(other[3], first[3])


@pytest.mark.parametrize("side_channel", [False, True])
def test_only_the_side_channel_lets_the_input_matter_once_every_concept_is_given(side_channel):
    model, state = random_model(expert_error=0, side_channel=side_channel)
    first, second = model.predict(state, told(model, [1, 2, 0], [1, 2, 0]))
    assert torch.allclose(first, second, atol=1e-4) != side_channel
    assert not torch.allclose(*model.predict(state), atol=1e-2)


def test_two_thousand_concepts_do_not_underflow_in_bf16():
    model, state = random_model(tuple(Variable(f"c{j}") for j in range(2000)), scale=3.0)
    state, correction = state.bfloat16(), told(model, *torch.randint(2, (2, 2000)).tolist())
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [model.predict(state), model.predict(state, correction), model.concept_probabilities(state)]
    assert all(output.isfinite().all() for output in outputs)
    torch.testing.assert_close(outputs[1], model.predict(state.float(), correction))


@pytest.fixture(scope="module")
def run(table):
    return cbmcore.train(model_config("evidence", table), table)


def test_the_policy_sees_neither_the_label_nor_a_concept_that_it_has_not_asked_for(run):
    seen = run.observe("test")
    turns = Simulation(seen, INFORMATION, PolicyTuning()).rollouts().turn
    values = seen.dataset.concept_values.copy()
    cells = np.ix_(seen.rows, seen.order)
    values[cells] = np.where(turns.numpy() >= 2, 1 - values[cells], values[cells])
    dataset = replace(seen.dataset, concept_values=values, labels=(seen.dataset.labels + 3) % 8)
    truth = seen.truth._replace(concepts=torch.from_numpy(values[cells]), target=(seen.truth.target + 3) % 8)
    changed = Simulation(replace(seen, dataset=dataset, truth=truth), INFORMATION, PolicyTuning()).rollouts().turn
    assert torch.equal(changed.clamp(max=3), turns.clamp(max=3))
    assert not torch.equal(changed, turns)


def test_asking_by_information_beats_asking_at_random_and_stops_at_its_target(run):
    values = cbmcore.evaluate(run, metrics=["correction_auc@information", "correction_auc@random", "questions"])
    assert values["correction_auc@information", 8] > values["correction_auc@random", 8] + 0.01
    assert values["ask@0.8_checked", 8] < values["ask@0.99_checked", 8] < 3
    assert cbmcore.evaluate(run, "val", metrics=["questions"])["ask@0.95_accuracy", 8] >= 0.95
    assert values["ask@0.95_accuracy", 8] == pytest.approx(0.95, abs=0.06)  # Two standard errors of the two splits.


def test_the_export_has_the_class_table_and_asks_one_question_at_a_time(run, tmp_path):
    folder = cbmcore.export(run, tmp_path / "model", target_accuracy=0.99, trust="full")
    beliefs, truth = pd.read_csv(folder / "class_table.csv", index_col=0), blobs().groupby("label").first()
    np.testing.assert_allclose(beliefs, truth[beliefs.columns].astype(float), atol=0.1)
    asked = {len(cbmcore.Predictor(folder).predict(sample).check_next) for sample in run.dataset.inputs.values[:20]}
    assert asked == {0, 1}


def test_a_continuous_concept_is_binned_on_train_and_a_continuous_target_is_refused(tmp_path):
    frame = blobs().filter(regex="label|feature")
    frame["concept:size"] = 10 * frame.label.str[-1].astype(int) + np.random.default_rng(0).normal(0, 2, len(frame))
    table = tmp_path / "t.csv"
    frame.to_csv(table, index=False)
    run = cbmcore.train(model_config("evidence", table) | {"model.bins": 8}, table)
    edges = run.model.edges[0] * run.model.columns.std + run.model.columns.mean
    np.testing.assert_allclose(
        edges, frame["concept:size"][run.dataset.rows("train")].quantile(np.arange(1, 8) / 8), atol=2
    )
    figures = cbmcore.evaluate(run)
    assert figures["corrected_accuracy", 1] > figures["accuracy", 1] + 0.05
    with pytest.raises(UserError, match="evidence is defined for classes only"):
        cbmcore.train(model_config("evidence", table) | {"data.target": "concept:size"}, table)


def test_a_realigned_concept_counts_as_its_likeliest_value():
    model, state = random_model()
    realigned = torch.tensor([[1, 0.2, 0.1, 0.7, 0.9], [0, 0.6, 0.0, 0.4, 0.3]])
    values = torch.tensor([[1, np.nan, np.nan], [0, np.nan, np.nan]])
    seen = Situation(model, state, values, torch.arange(3), torch.Generator(), _realign=lambda *_: realigned)
    torch.testing.assert_close(seen.output(), model.predict(state, told(model, [1, 2, 1], [0, 0, 0])))
