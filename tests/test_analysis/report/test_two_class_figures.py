"""Every figure of a two-class report, its card and `score`, recomputed from the stored predictions by scikit-learn."""

import json
import re
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import analysis
import cbmcore
from analysis.artefacts import named
from analysis.stats.answer import answer_of
from cbmcore import Predictor, UserError
from cbmcore.exporting.figures import SCORE_TITLES, Figure
from sweeps import Arm, LogUniform, Study

from support import blobs, invoke, json_rows, noise, sweep_here

DESCRIPTION = """
table: t.csv
target: label
group: patient
concepts: [veil, streaks, coin]
intended_use: Triage of <lesions>.
"""
KEYS = {"data.name": "table", "data.sensitivity": 0.9, "data.subgroups": "site", "data.comparators": "checklist"}
KEYS |= {"model.name": "matryoshka", "model.nesting": "2-3", "train.lr": 0.03, "train.epochs": 12}
KEYS |= {"train.balance_classes": True, "eval.policies": "prefix", "eval.metrics": "stopping_rule"}


def lesions():
    """The disease is in 10% of train, 30% of validation and 20% of test. Its checklist runs from high to low."""
    rng = np.random.default_rng(0)
    split = np.repeat(["train", "val", "test"], [1000, 400, 500])
    ill = rng.random(1900) < np.repeat([0.1, 0.3, 0.2], [1000, 400, 500])
    signs = (rng.random((1900, 2)) < np.where(ill, 0.85, 0.15)[:, None]).astype(int)
    columns = {
        "label": np.where(ill, "melanoma", "naevus"),
        "split": split,
        "veil": signs[:, 0],
        "streaks": signs[:, 1],
    }
    columns |= {"coin": rng.integers(2, size=1900), "site": rng.choice(["A", "B"], 1900)}
    columns |= {
        "checklist": rng.binomial(7, np.where(ill, 0.4, 0.6)),
        "patient": [f"P{row // 2}" for row in range(1900)],
    }
    features = np.repeat(signs, 2, 1) + rng.normal(0, 0.8, (1900, 4))
    return pd.DataFrame(columns | {f"feature:{j}": features[:, j].round(4) for j in range(4)})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rule")
    lesions().to_csv(folder / "t.csv", index=False)
    (folder / "d.yaml").write_text(DESCRIPTION)
    sweep_here(Study("?", [Arm("a")], KEYS, seeds=1), folder / "out", data=folder / "d.yaml")
    cbmcore.export(folder / "out", folder / "model", trust="full")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return analysis.load(folder / "out")


def said(results, split="test", level=3):
    rows = results.predictions.query("split == @split and level == @level")
    table = lesions().iloc[rows["sample"]].assign(ill=lambda frame: frame.label == "melanoma")
    for prefix, of_rows in (("", rows.probabilities), ("corrected_", rows.corrected_probabilities)):
        table[f"{prefix}risk"] = [float(chances[0]) for chances in of_rows]
    flagged = {"flagged": rows.predicted == "melanoma", "corrected_flagged": rows.corrected == "melanoma"}
    return table.assign(**{name: column.to_numpy() for name, column in flagged.items()})


def stored(results, level=3):
    return results.metrics.query("split == 'test' and level == @level").set_index("metric").value


def by_scikit_learn(ill, flagged, risk):
    log_odds = logit(risk.to_numpy())
    return {
        "accuracy": metrics.accuracy_score(ill, flagged),
        "balanced_accuracy": metrics.balanced_accuracy_score(ill, flagged),
        "macro_f1": metrics.f1_score(ill, flagged, average="macro"),
        "sensitivity": metrics.recall_score(ill, flagged),
        "specificity": metrics.recall_score(~ill, ~flagged),
        "positive_predictive_value": metrics.precision_score(ill, flagged),
        "negative_predictive_value": metrics.precision_score(~ill, ~flagged),
        "auroc": metrics.roc_auc_score(ill, risk),
        "positive_average_precision": metrics.average_precision_score(ill, risk),
        "brier": metrics.brier_score_loss(ill, risk),
        "calibration_slope": LogisticRegression(C=np.inf, tol=1e-9).fit(log_odds[:, None], ill).coef_.item(),
        "calibration_intercept": brentq(lambda shift: expit(log_odds + shift).mean() - ill.mean(), -9, 9),
    }


def test_risks_are_true_on_validation_and_one_threshold_decides_with_and_without_corrections(results):
    for level in (2, 3):
        validation = said(results, "val", level)
        assert [validation.risk.mean(), validation.corrected_risk.mean()] == pytest.approx([validation.ill.mean()] * 2)
    test, threshold = said(results), stored(results).threshold
    assert (test.flagged == (test.risk > threshold)).all()
    assert (test.flagged != (test.risk > 0.5)).any()
    assert (test.corrected_flagged == (test.corrected_risk > threshold)).all()


def test_the_metrics_the_curves_and_the_first_screen(results):
    test, ours = said(results), stored(results)
    expected = by_scikit_learn(test.ill, test.flagged, test.risk)
    corrected = by_scikit_learn(test.ill, test.corrected_flagged, test.corrected_risk)
    expected |= {f"corrected_{name}": corrected[name] for name in ("accuracy", "sensitivity", "specificity")}
    assert ours[list(expected)].to_dict() == pytest.approx(expected, abs=1e-5)
    assert stored(results, 0).budget_accuracy == pytest.approx(expected["accuracy"])

    curve = results.interventions.query("split == 'test' and policy == 'prefix' and head == 'full'").set_index("k")
    rates = ["accuracy", "balanced_accuracy", "sensitivity", "specificity"]
    for k, of_k in ((0, expected), (3, corrected)):
        assert curve.loc[k, rates].tolist() == pytest.approx([of_k[name] for name in rates])
    assert curve.cross_entropy[3] == pytest.approx(
        metrics.log_loss(test.ill, test.corrected_risk) / np.log(2), abs=1e-5
    )
    matched = results.interventions.query("split == 'test' and policy == 'prefix' and head == 'matched'").set_index("k")
    assert matched.accuracy[2] == pytest.approx((said(results, level=2).corrected_flagged == test.ill).mean())

    (section,) = named(results).values()
    sentences = " ".join(answer_of(section.main).sentences())
    assert f"misses {(test.ill & ~test.flagged).sum()} of {test.ill.sum()}" in sentences
    assert f"specificity from {expected['specificity']:.0%} to {corrected['specificity']:.0%}" in sentences


def test_the_subgroups_the_confusions_the_mistakes_and_the_plots(results):
    test, tables = said(results), analysis.tables(results)
    for site, rows in test.groupby("site"):
        row, expected = (
            tables["test/subgroups"].set_index("Value").loc[site],
            by_scikit_learn(rows.ill, rows.flagged, rows.risk),
        )
        names = ("accuracy", "sensitivity", "specificity")
        assert [row[f"{name.title()} (%)"] for name in names] == pytest.approx([100 * expected[name] for name in names])
    confusion = results.read("breakdowns", results.runs.run_id).query("split == 'test' and by == 'confusion'")
    assert confusion.samples.tolist() == metrics.confusion_matrix(~test.ill, ~test.flagged).ravel().tolist()
    mistakes = test.loc[results.read("mistakes", results.runs.run_id)["sample"]]
    assert len(mistakes) == 4
    assert (mistakes.ill != mistakes.flagged).all()

    calibration, benefit = analysis.figures(results)["test/risks"].axes
    tenths = [test.sort_values("risk").iloc[start : start + 50] for start in range(0, 500, 50)]
    points = [[100 * rows.risk.mean(), 100 * rows.ill.mean()] for rows in tenths]
    np.testing.assert_allclose(calibration.lines[1].get_xydata(), points, atol=1e-3)
    (_, alarms), (_, found) = metrics.confusion_matrix(test.ill, test.risk > 0.2)
    assert benefit.lines[0].get_xydata()[19] == pytest.approx([20, (found - alarms / 4) / 5])


def test_a_comparator_is_a_row_with_a_paired_difference(results):
    test, validation, tables = said(results), said(results, "val"), analysis.tables(results)
    area = metrics.roc_auc_score(test.ill, -test.checklist)
    row = tables["test/answer"].set_index("Model").loc["checklist"]
    assert row["AUROC (%)"] == pytest.approx(100 * area)
    cut = next(c for c in range(8) if (validation.checklist[validation.ill] <= c).mean() >= 0.94)
    assert row["Sensitivity (%)"] == pytest.approx(100 * metrics.recall_score(test.ill, test.checklist <= cut))
    assert tables["test/comparators"].AUROC.item() == pytest.approx(100 * (stored(results).auroc - area))


def test_the_card(folder, results):
    test, card = said(results), (folder / "model/MODEL_CARD.md").read_text()
    for name, value in by_scikit_learn(test.ill, test.flagged, test.risk).items():
        assert re.search(rf"\| {SCORE_TITLES[name]} \| {Figure(value).text(name)} \(.+\) \|", card), name
    at_b = test[test.ill & (test.site == "B")]
    assert f"| site | B | Sensitivity | {len(at_b)} | {at_b.flagged.mean():.1%} (" in card
    assert f"| test | 500 | 250 | {test.ill.sum()} ({test.ill.mean():.1%}) |" in card
    assert f"exceeds {100 * stored(results).threshold:.3g}%" in card
    assert "for a sensitivity of 90%" in card
    assert r"Intended use: Triage of \<lesions\>." in card
    assert "hadn't learnt to predict coin" in card
    assert f"trained on {results.runs.finished[0][:10]}" in card
    assert "Warning" not in card


def test_predict_onnx_and_score_give_the_stored_answers(folder, results, tmp_path):
    test = said(results)
    test.filter(regex="^(label|veil|streaks|coin|site|patient|checklist|feature)").to_csv(
        tmp_path / "new.csv", index=False
    )
    features, model = test.filter(like="feature:").to_numpy("f4"), Predictor(folder / "model")
    truth = test[list(model.concept_names)].to_numpy("f4")
    cbmcore.export(folder / "out", tmp_path / "model", trust="full", onnx=True)
    session = onnxruntime.InferenceSession(tmp_path / "model/model.onnx")
    _, chances, answers = session.run(None, {"input": features, "corrections": truth})
    np.testing.assert_allclose(chances[:, 0], test.corrected_risk, atol=1e-5)
    assert ((answers == 0) == test.corrected_flagged)[answers >= 0].all()
    assert session.run(None, {"input": features[:2] * np.nan, "corrections": truth[:2]})[2].tolist() == [-1, -1]

    rows = pd.DataFrame(json_rows("predict", folder / "model", tmp_path / "new.csv"))
    is_answered = ~rows.unfamiliar.to_numpy()
    assert is_answered.mean() > 0.98
    assert ((rows.predicted == "melanoma").to_numpy() == test.flagged & is_answered).all()
    printed = invoke(
        "score", folder / "model", tmp_path / "new.csv", "--out", tmp_path / "s", "--set", "data.comparators=checklist"
    )
    saved, scores = (
        pd.read_csv(tmp_path / "s/predictions.csv"),
        pd.read_csv(tmp_path / "s/scores.csv", index_col=0).value,
    )
    assert saved.predicted.tolist() == rows.predicted.tolist()
    assert saved.row.tolist() == list(range(2, 502))
    expected = by_scikit_learn(test.ill, test.flagged, test.risk)
    true, answered, classes = saved.target, saved.predicted, {"labels": ["melanoma", "naevus"], "average": None}
    recalls, precisions = (
        metrics.recall_score(true, answered, **classes),
        metrics.precision_score(true, answered, **classes),
    )
    expected |= dict(zip(list(expected)[3:7], [*recalls, *precisions], strict=True))
    expected |= {"accuracy": (true == answered).mean(), "balanced_accuracy": recalls.mean()}
    expected["macro_f1"] = metrics.f1_score(true, answered, **classes).mean()
    assert scores[list(expected)].to_dict() == pytest.approx(expected, abs=1e-5)
    assert f"'checklist' has an AUROC of {metrics.roc_auc_score(test.ill, -test.checklist):.1%}" in printed
    assert re.search(r"site +B +Sensitivity", printed)
    assert (tmp_path / "s/risks.png").exists()


def test_score_leaves_out_trained_subjects_or_says_that_it_cannot(folder, tmp_path):
    later = lesions().drop(columns="split").iloc[1300:1600]
    later = later.assign(**{"feature:0": later["feature:0"] + 0.01})
    later.assign(patient=later.patient.str.lower()).to_csv(tmp_path / "new.csv", index=False)
    printed = invoke("score", folder / "model", tmp_path / "new.csv")
    assert "100 of 300 rows are of 50 subject(s) that it was trained or tuned on" in printed
    assert "these 200" in printed
    later.drop(columns="patient").to_csv(tmp_path / "new.csv", index=False)
    assert "Subjects can't be checked" in invoke("score", folder / "model", tmp_path / "new.csv")


def test_score_counts_an_unfamiliar_row_as_predict_does(folder, tmp_path):
    new = lesions().query("split == 'test' and label == 'melanoma'")[:40]
    new.assign(**{"feature:0": np.where(np.arange(40) < 10, 99, new["feature:0"])}).to_csv(
        tmp_path / "t.csv", index=False
    )
    called = np.mean(
        [row["predicted"] == "melanoma" for row in json_rows("predict", folder / "model", tmp_path / "t.csv")]
    )
    printed = invoke("score", folder / "model", tmp_path / "t.csv")
    assert called <= 0.75
    assert "10 of 40 “melanoma”" in printed
    assert re.search(rf"Sensitivity +{called:.1%}", printed)
    assert re.search(rf"Balanced accuracy +{called:.1%}", printed)


def test_an_explanation_shows_the_threshold_and_what_was_not_learnt(folder, results, tmp_path):
    lesions()[-1:].to_csv(tmp_path / "one.csv", index=False)
    printed = invoke("predict", folder / "model", tmp_path / "one.csv", "--explain")
    assert f"“melanoma” above a risk of {100 * stored(results).threshold:.3g}%" in printed
    assert re.findall(r"(\w+)=\w+ \([^)]*not learnt\)", printed) == ["coin"]


def test_an_export_is_replaced_whole_and_predict_never_writes_into_it(folder, tmp_path):
    moved = shutil.copytree(folder / "model", tmp_path / "moved")
    (moved / "model.onnx").write_text("of the old weights")
    (moved / "class_table.csv").write_text("class")
    with pytest.raises(UserError, match="is an input of this command"):
        invoke("predict", moved, folder / "t.csv", "--out", moved / "class_table.csv", "--overwrite")
    cbmcore.export(folder / "out", moved, overwrite=True)
    assert sorted(path.name for path in moved.iterdir()) == ["MODEL_CARD.md", "model.json", "model.safetensors"]


def test_a_search_for_specificity_at_the_wanted_sensitivity(folder, tmp_path):
    study = Study("?", [Arm("a", search={"train.head_lr": LogUniform(1e-3, 0.1)})], KEYS, 1, samples=2)
    for wanted in (0.9, 0.8):
        flags = {"data": folder / "d.yaml", "objective": ("specificity",), "pinned": {"data.sensitivity": wanted}}
        sweep_here(study, tmp_path, **flags)
        results = analysis.load(tmp_path)
        validation, run = said(results, "val"), results.runs.query("role == 'replicate'").iloc[0]
        assert run.objective == pytest.approx(metrics.recall_score(~validation.ill, ~validation.flagged))
        assert wanted < metrics.recall_score(validation.ill, validation.flagged) < wanted + 0.07
        trials = results.runs.query("role == 'search'")
        assert len(trials) == 2
        assert trials.objective.max() == pytest.approx(run.objective, abs=0.06)
    unpromised = {key: value for key, value in KEYS.items() if key != "data.sensitivity"}
    with pytest.raises(UserError, match="chosen at a wanted sensitivity"):
        sweep_here(Study("?", study.arms, unpromised, 1, samples=2), tmp_path, **flags | {"pinned": {}})


def test_ordered_classes(tmp_path):
    order, frame = ["none", "mild", "moderate", "severe"], noise(600, features=3)
    grade = np.digitize(frame["feature:0"] + 0.5 * frame["feature:1"], [-1, 0, 1])
    frame.assign(label=np.array(order)[grade], red=frame["feature:0"] > 0).to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "d.yaml").write_text("table: t.csv\ntarget: {column: label, kind: ordinal}")
    with pytest.raises(UserError, match="List the ordered classes from the lowest"):
        cbmcore.load("table", tmp_path / "d.yaml")
    (tmp_path / "d.yaml").write_text(f"table: t.csv\ntarget: {{column: label, kind: ordinal, categories: {order}}}")
    study = Study("?", [Arm("a")], {"data.name": "table", "model.name": "cbm", "train.epochs": 8}, 1)
    sweep_here(study, tmp_path / "out", data=tmp_path / "d.yaml")
    results = analysis.load(tmp_path / "out")
    rows = results.predictions.query("split == 'test'")
    true, given = (np.array([order.index(name) for name in column]) for column in (rows.target, rows.predicted))
    expected = [metrics.cohen_kappa_score(true, given, weights="quadratic"), metrics.mean_absolute_error(true, given)]
    assert analysis.tables(results)["test/imbalance"].loc[
        0, ["Weighted kappa", "Mean absolute error"]
    ].tolist() == pytest.approx(expected)
    model = cbmcore.export(tmp_path / "out", tmp_path / "model")
    low, high = json.loads((model / "model.json").read_text())["test_intervals"]["weighted_kappa"]
    resamples = np.random.default_rng(0).integers(len(true), size=(200, len(true)))
    spread = np.std([metrics.cohen_kappa_score(true[r], given[r], weights="quadratic") for r in resamples])
    assert (high - low) / 4 == pytest.approx(spread, rel=0.2)
    assert re.search(rf"Weighted kappa +{expected[0]:.3f}", invoke("score", model, tmp_path / "t.csv"))


def test_with_more_classes_each_mean_probability_is_its_rate_on_validation(tmp_path):
    frame = blobs(900).assign(split=["train"] * 400 + ["val"] * 400 + ["test"] * 100)
    frame = frame[(frame.split != "val") | (frame.label < "class 4") | (frame.index % 3 == 0)]
    frame.to_csv(tmp_path / "t.csv", index=False)
    run = cbmcore.train({"data.name": "table", "model.name": "cbm", "train.epochs": 8}, tmp_path / "t.csv")
    validation, model = frame.query("split == 'val'"), Predictor(cbmcore.export(run, tmp_path / "model"))
    chances = pd.DataFrame(
        p.probabilities for _, p in model.predict_many(validation.filter(like="feature:").to_numpy())
    )
    assert chances.mean().to_dict() == pytest.approx(validation.label.value_counts(normalize=True).to_dict(), abs=1e-4)
