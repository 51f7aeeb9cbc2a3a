"""An export weighs a person's answers, says when it is sure, and can fit its trust to a team's own answers."""

import json

import numpy as np
import pandas as pd
import pytest

import cbmcore
from cbmcore import Predictor, UserError
from cbmcore.evaluation.curves.corrections import mean_curve
from cbmcore.evaluation.part import Context
from cbmcore.evaluation.policies.policy import parse_policy

from support import answered, blobs, invoke, model_config, with_people

TRAINED, NEW = blobs(3200)[:2400], blobs(3200)[2400:]
FEATURES = NEW.filter(like="feature:").to_numpy()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    people = with_people(tmp_path_factory.mktemp("people"), frame=TRAINED)
    names = ("cbm", "probe", "matryoshka")
    return {name: cbmcore.train(model_config(name, people) | {"train.epochs": 8}, people) for name in names}


def accuracy(model, answers=None):
    rows = [{}] * len(NEW) if answers is None else answers.filter(like="::").to_dict("records")
    return np.mean([found.guess for _, found in model.predict_each(zip(FEATURES, rows, strict=True))] == NEW.label)


def answers_entry(folder):
    return json.loads((folder / "model.json").read_text())["answers"]


def test_peoples_answers_help_the_default_export_and_harm_one_that_takes_them_as_facts(trained, tmp_path):
    weighed = Predictor(cbmcore.export(trained["cbm"], tmp_path / "weighed"))
    full = Predictor(cbmcore.export(trained["cbm"], tmp_path / "full", trust="full"))
    people = answered(NEW, 0.7, 0.25)
    assert accuracy(weighed, people) > accuracy(weighed) + 0.02
    assert accuracy(full, people) < accuracy(full) - 0.1
    assert accuracy(full, NEW) == 1


@pytest.mark.parametrize("name", ["cbm", "probe"])
def test_an_export_asks_and_answers_as_the_reported_curve_does(name, trained, tmp_path):
    run = trained[name]
    model = Predictor(cbmcore.export(run, tmp_path, target_accuracy=1))
    seen = run.observe("test", 60)
    reported = mean_curve(seen, parse_policy("interview"), Context(run.observe)).score[:, :4]
    found = []
    for _, row in TRAINED.iloc[seen.rows].iterrows():
        sample, answers = model.encode(row.filter(like="feature:").to_numpy(float)), {}
        for _ in range(4):
            found.append(model.predict(sample, answers).guess == row.label)
            question = model.next_question(sample, answers)
            answers[question] = row[question]
    assert found == reported.flatten().bool().tolist()


def test_sure_answers_are_right_as_often_as_the_target_for_the_people_assumed(trained, tmp_path):
    model = Predictor(cbmcore.export(trained["cbm"], tmp_path, target_accuracy=0.95))
    when_sure = []
    for features, (_, row) in zip(FEATURES[:400], answered(NEW, 0.7, 0.25).iterrows(), strict=False):
        sample, answers = model.encode(features), {}
        while (prediction := model.predict(sample, answers)).check_next:
            answers |= {name: row[name] for name in prediction.check_next}
        if prediction.is_sure:
            when_sure.append(prediction.label == row.label)
    assert 100 < len(when_sure) < 400
    assert np.mean(when_sure) >= 0.95


@pytest.mark.parametrize(("target", "is_reached"), [(0.6, True), (0.99, False)])
def test_a_target_that_cannot_be_reached_is_called_that(target, is_reached, trained, tmp_path):
    folder = cbmcore.export(trained["cbm"], tmp_path / "model", target_accuracy=target)
    NEW[:2].to_csv(tmp_path / "new.csv", index=False)
    for text in ((folder / "MODEL_CARD.md").read_text(), invoke("predict", folder, tmp_path / "new.csv")):
        assert ("can't be reached" not in text) == is_reached


@pytest.mark.parametrize(("name", "budget"), [("cbm", None), ("probe", None), ("matryoshka", 4)])
def test_onnx_weighs_answers_as_python_does(name, budget, trained, tmp_path):
    import onnxruntime

    model = Predictor(cbmcore.export(trained[name], tmp_path, budget, onnx=True))
    answers = np.full((1, len(model.concept_names)), np.nan, np.float32)
    answers[0, :2] = 1, 0
    inputs = {"input": FEATURES[:1].astype(np.float32), "corrections": answers}
    classes = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["classes"], inputs)[0][0]
    expected = model.predict(FEATURES[0], dict(zip(model.concept_names, ["yes", "no"], strict=False))).probabilities
    np.testing.assert_allclose(classes, list(expected.values()), atol=1e-4)
    assert expected != model.predict(FEATURES[0]).probabilities


def test_an_explanation_never_offers_a_concepts_present_value(trained, tmp_path):
    model = Predictor(cbmcore.export(trained["cbm"], tmp_path))
    for features in FEATURES[:20]:
        found = model.explain(features)
        ((name, value),) = found.correction.items()
        assert value != {concept.name: concept.value for concept in found.prediction.concepts}[name]


def test_the_probe_takes_no_answers_as_facts(trained, tmp_path):
    with pytest.raises(UserError, match="probe can't take answers as facts"):
        cbmcore.export(trained["probe"], tmp_path, trust="full")


def test_the_trust_is_fitted_to_a_teams_own_answers(trained, tmp_path):
    """This team reads the questions the wrong way round, which the table of counts can learn."""
    team = pd.concat([answered(NEW[:300], 0.1, 0.9, seed).assign(rater=f"r{seed}") for seed in (1, 2)])
    team.to_csv(tmp_path / "team.csv", index=False)
    default = Predictor(cbmcore.export(trained["cbm"], tmp_path / "default"))
    fitted = Predictor(cbmcore.export(trained["cbm"], tmp_path / "fitted", answers=tmp_path / "team.csv"))
    later = answered(NEW, 0.1, 0.9, seed=3)
    assert accuracy(default, later) < accuracy(default) < accuracy(fitted, later) - 0.05
    assert answers_entry(tmp_path / "fitted")["real_samples"] == 300


def test_with_too_few_answers_the_default_stays_and_the_output_says_how_many_it_takes(trained, tmp_path):
    pd.concat([TRAINED.iloc[trained["cbm"].dataset.rows("train")], NEW[:20]]).to_csv(tmp_path / "t.csv", index=False)
    with pytest.warns(UserWarning, match="answers on 20 new samples, and fitting the trust takes 50"):
        cbmcore.export(trained["cbm"], tmp_path / "few", answers=tmp_path / "t.csv")
    assert answers_entry(tmp_path / "few") == answers_entry(cbmcore.export(trained["cbm"], tmp_path / "default"))


@pytest.mark.parametrize(
    ("rates", "rows", "verdict"),
    [((0.9, 0.1), 800, "helped"), ((0.1, 0.9), 800, "did harm"), ((0.7, 0.25), 12, "made no significant difference")],
)
def test_score_says_whether_the_answers_helped(rates, rows, verdict, trained, tmp_path):
    answered(NEW[:rows], *rates).to_csv(tmp_path / "new.csv", index=False)
    output = invoke("score", cbmcore.export(trained["cbm"], tmp_path / "model"), tmp_path / "new.csv")
    assert f"The table's answers {verdict}" in " ".join(output.split())
