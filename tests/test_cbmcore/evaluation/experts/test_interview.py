"""The answer model and the policy `interview`, against Bayes' rule and on people whose answers are known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.naive_bayes import BernoulliNB

import cbmcore
from cbmcore import UserError, Variable
from cbmcore.evaluation.curves.corrections import mean_curve
from cbmcore.evaluation.experts.answer_model import AnswerModel, AnswerSource, fit_answer_model
from cbmcore.evaluation.experts.interview import AnswerWeighing, Interview, Trust
from cbmcore.evaluation.experts.simulated import expert_answers
from cbmcore.evaluation.experts.temperature import Calibration
from cbmcore.evaluation.experts.trust import CAUTIOUS, AssumedPeople, fit_counted_weighing, fit_weighing
from cbmcore.evaluation.part import Context
from cbmcore.evaluation.policies.policy import parse_policy

from support import answered, blobs, model_config, with_people

NAN = np.nan
CONCEPTS, SIZES = (Variable("a"), Variable.numbered("b", 3), Variable("c")), (2, 3, 2)
LOGITS = torch.tensor([[2.0, 0.5, -1.0, 1.0]])


def random_interview(trust, temperature=1.0, is_per_sample=False, concept_probabilities=None):
    """Also returns the table of each concept, [classes, values]."""
    model = AnswerModel(CONCEPTS, 4, is_per_sample)
    model.table = model.slots.normalised(torch.rand(4, 7, generator=torch.Generator().manual_seed(0)) + 0.05)
    weighing = AnswerWeighing(model, trust, Calibration(temperature, torch.zeros(4)))
    return Interview(weighing, LOGITS, concept_probabilities), [t.double().numpy() for t in model.table.split(SIZES, 1)]


def beliefs(interview, answers, temperature=1.0):
    return (interview.output(interview.hear(torch.tensor([answers]).float())) / temperature).softmax(1)[0].numpy()


def shrunk(table):
    return 0.9 * table + 0.1 * table.mean(0)


def test_answers_multiply_the_calibrated_probabilities_by_their_chances_to_the_power_of_the_trust():
    interview, (a, b, _) = random_interview(Trust(0.6, 0.25), temperature=2)
    expected = softmax(LOGITS[0].numpy() / 2) * (shrunk(a)[:, 1] * shrunk(b)[:, 2]) ** (0.6 / 1.25)
    np.testing.assert_allclose(beliefs(interview, [1, 2, NAN], 2), expected / expected.sum(), rtol=1e-5)


def test_an_answer_with_a_confidence_shares_its_evidence_between_yes_and_no():
    interview, (a, _, _) = random_interview(Trust(1, 0))
    expected = softmax(LOGITS[0].numpy() + 0.8 * np.log(shrunk(a)[:, 1]) + 0.2 * np.log(shrunk(a)[:, 0]))
    np.testing.assert_allclose(beliefs(interview, [0.8, NAN, NAN]), expected, rtol=1e-5)


def test_a_questions_gain_is_the_mutual_information_of_its_answer_and_the_class():
    interview, tables = random_interview(Trust(1, 0))
    gains = interview.gains(interview.hear(torch.tensor([[1, NAN, NAN]])))[0]
    present = beliefs(interview, [1, NAN, NAN])
    for concept in (1, 2):
        joint = present[:, None] * shrunk(tables[concept])
        information = entropy(joint.sum(0)) + entropy(joint.sum(1)) - entropy(joint.ravel())
        assert gains[concept].item() == pytest.approx(information, abs=1e-5)


def test_an_answer_that_the_model_had_already_seen_in_the_input_does_not_count_twice():
    sure_of_yes = torch.tensor([[1.0, 0.3, 0.3, 0.4, 0.5]])
    knowing, _ = random_interview(Trust(1, 0), is_per_sample=True, concept_probabilities=sure_of_yes)
    blind, _ = random_interview(Trust(1, 0), is_per_sample=True)
    before = LOGITS.softmax(1)[0].numpy()
    np.testing.assert_allclose(beliefs(knowing, [1, NAN, NAN]), before, atol=1e-3)
    assert np.abs(beliefs(blind, [1, NAN, NAN]) - before).max() > 0.03


def test_drawn_answers_have_the_tables_frequencies():
    model = AnswerModel(CONCEPTS, 2, is_per_sample=False)
    model.table = torch.tensor([[0.9, 0.1, 0.2, 0.5, 0.3, 0.4, 0.6], [0.5, 0.5, 0.0, 0.1, 0.9, 1.0, 0.0]])
    classes = torch.arange(20_000) % 2
    counts = model.counts(model.draw(classes, torch.Generator().manual_seed(0)), classes)
    torch.testing.assert_close(counts / 10_000, model.table, atol=0.02, rtol=0)


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    return with_people(tmp_path_factory.mktemp("people"), rows=2400)


@pytest.fixture(scope="module", params=["probe", "cbm", "evidence"])
def run(request, people):
    return cbmcore.train(model_config(request.param, people) | {"train.epochs": 8}, people)


def curve(run, label, dataset=None):
    def observe(split):
        return replace(run.observe(split), dataset=dataset or run.dataset)

    return 100 * mean_curve(observe("test"), parse_policy(label), Context(observe)).score.nanmean(0).numpy()


def test_peoples_answers_help_when_they_are_weighed_and_do_harm_as_facts(run):
    weighed = curve(run, "interview:rates")
    assert weighed[0] == pytest.approx(100 * cbmcore.evaluate(run)["accuracy", 8])
    assert weighed[4] > weighed[0] + 1.5
    assert weighed.min() > weighed[0] - 0.5
    if not run.model.no_concepts:
        assert curve(run, "confidence:rates")[-1] < weighed[0] - 3


def test_the_cautious_default_does_no_harm_with_people_and_gains_with_the_labels(run):
    without_rates = replace(run.dataset, answer_rates=None)
    weighing = fit_weighing(replace(run.observe("val"), dataset=without_rates))
    assert weighing.trust == CAUTIOUS
    assert weighing.answer_model.table[:, 1::2].unique().tolist() == pytest.approx([0.15, 0.65])
    with_labels = curve(run, "interview", without_rates)
    assert with_labels[4] > with_labels[0] + 3


def test_answers_are_drawn_at_their_classes_rates(run):
    seen = run.observe("train")
    answers = expert_answers(seen, parse_policy("interview:rates"), torch.Generator().manual_seed(0))
    is_true = seen.truth.concepts.bool()
    assert answers[is_true].mean().item() == pytest.approx(0.7, abs=0.02)
    assert answers[~is_true].mean().item() == pytest.approx(0.25, abs=0.02)


def recorded(dataset, answers):
    return replace(dataset, second_labels=answers.filter(like="::").to_numpy(np.float32), answer_rates=None)


def test_the_trust_is_fitted_to_recorded_answers(run):
    def weight(answers):
        return fit_weighing(replace(run.observe("val"), dataset=recorded(run.dataset, answers))).trust.weight

    careful, guessing = answered(blobs(2400), 0.9, 0.1), answered(blobs(2400), 0.5, 0.5)
    is_validation = pd.Series(run.dataset.split == 1)
    assert weight(careful) >= 0.6
    assert weight(careful.mask(is_validation, guessing, axis=0)) <= 0.05


def test_nothing_is_fitted_on_the_test_split(run):
    dataset = recorded(run.dataset, answered(blobs(2400), 0.8, 0.2))
    is_test = dataset.split == 2
    spoilt = replace(
        dataset,
        labels=np.where(is_test, 0, dataset.labels),
        concept_values=np.where(is_test[:, None], 1, dataset.concept_values),
        second_labels=np.where(is_test[:, None], 0, dataset.second_labels),
    )
    first, second = (fit_weighing(replace(run.observe("val"), dataset=data)) for data in (dataset, spoilt))
    assert first.trust == second.trust
    assert torch.equal(first.answer_model.table, second.answer_model.table)


def test_too_few_recorded_answers_leave_the_cautious_trust(run):
    answers = answered(blobs(2400), 0.9, 0.1).filter(like="::").astype(float)
    answers[200:] = NAN
    assumed = AssumedPeople(replace(run.observe("val"), dataset=recorded(run.dataset, answers)))
    assert 0 < assumed.real_samples < 50
    assert assumed.panel()[0].trust == CAUTIOUS


def test_a_concepts_error_is_counted_where_labels_differ_within_a_class(tmp_path):
    labelled = answered(blobs(4000), 0.8, 0.2)
    labelled.to_csv(tmp_path / "t.csv", index=False)
    dataset = cbmcore.load("table", tmp_path / "t.csv")
    assert fit_answer_model(dataset, np.arange(8))[1] == AnswerSource.LABELS
    # The first labelling is the vote of the two, so it is half of the answers and never wrong.
    model, source = fit_answer_model(recorded(dataset, answered(labelled, 0.8, 0.2, seed=1)), np.arange(8))
    assert (source, model.is_per_sample) == (AnswerSource.RECORDED, True)
    np.testing.assert_allclose(model.errors, 0.1, atol=0.015)


def test_a_group_is_one_question_and_costs_are_added_up(run):
    context = Context(run.observe, costs=(("a", 3.0), ("b", 5.0)))
    found = mean_curve(run.observe("test"), parse_policy("interview:group"), context)
    assert found.cost[:, -1].unique().tolist() == [8]
    assert found.score[:, -1].mean().item() == pytest.approx(curve(run, "interview")[-1] / 100)


def test_a_continuous_concept_counts_by_its_bin(tmp_path):
    frame = blobs().filter(regex="label|feature")
    frame["concept:size"] = 10 * frame.label.str[-1].astype(int) + np.random.default_rng(0).normal(0, 2, len(frame))
    frame.to_csv(tmp_path / "t.csv", index=False)
    found = curve(cbmcore.train(model_config("probe", tmp_path), tmp_path / "t.csv"), "interview")
    assert found[1] > found[0] + 5


def test_interview_does_not_realign():
    with pytest.raises(UserError, match="can't realign"):
        parse_policy("interview:realign")


@pytest.fixture(scope="module")
def probe_with_people(tmp_path_factory):
    description = with_people(tmp_path_factory.mktemp("counted"), 900)
    return cbmcore.train({"data.name": "table", "model.name": "probe", "train.epochs": 2}, description)


@pytest.mark.parametrize("scale", [1 / 32, 32])
def test_the_scale_of_a_heads_logits_does_not_change_its_calibrated_probabilities(scale, table):
    run = cbmcore.train(model_config("probe", table), table)

    def calibrated():
        seen = run.observe("val")
        return Calibration.fit(seen).log_probabilities(seen.output()).exp()

    before = calibrated()
    for weights in run.model.head.parameters():
        weights.data *= scale
    run.calibrate()
    torch.testing.assert_close(calibrated(), before, atol=1e-3, rtol=0)


def test_the_counted_table_is_naive_bayes_on_the_training_labels_whatever_the_rates(probe_with_people):
    run = probe_with_people
    dataset, seen = run.dataset, run.observe("test")
    weighing = replace(fit_counted_weighing(run.observe("val")), trust=Trust(1, 0), calibration=Calibration(1, 0))
    train = dataset.rows("train")
    bayes = BernoulliNB(alpha=0.5).fit(dataset.concept_values[train][:, run.order], dataset.labels[train])
    chance_of_yes = 0.02 + 0.96 * np.exp(bayes.feature_log_prob_)
    answers = dataset.concept_values[seen.rows][:, run.order]
    expected = answers @ np.log(chance_of_yes).T + (1 - answers) @ np.log(1 - chance_of_yes).T
    heard = Interview(weighing, seen.output(), None).hear(torch.from_numpy(answers))
    np.testing.assert_allclose(heard.evidence, expected, atol=1e-3)


def test_the_control_of_random_corrections_ends_where_its_chosen_questions_do_but_rises_later(probe_with_people):
    context = Context(probe_with_people.observe, repeats=2)
    seen = probe_with_people.observe("test")
    chosen, at_random = (mean_curve(seen, parse_policy(name), context).score for name in ("counted", "counted_random"))
    assert torch.equal(chosen[:, [0, -1]], at_random[:, [0, -1]])
    assert chosen[:, -1].mean() > 0.99
    assert chosen[:, 0].mean() < at_random[:, 1].mean() < chosen[:, 1].mean()
    assert mean_curve(seen, parse_policy("counted_random:group"), context).score.shape[1] == 3


@pytest.mark.parametrize("name", ["cbm", "probe"])
def test_the_area_score_is_half_the_accuracy_and_half_the_area(name, table):
    run = cbmcore.train(model_config(name, table) | {"train.epochs": 3}, table)
    values = cbmcore.evaluate(run, "val", ["area_score", "correction_auc@random:group"])
    area = values.get(("correction_auc@random:group", 8), values["accuracy", 8])
    assert values["area_score", 8] == pytest.approx((values["accuracy", 8] + area) / 2)
