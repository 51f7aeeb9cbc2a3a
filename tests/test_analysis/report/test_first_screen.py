"""The answer that opens a report: its figures against scikit-learn's, and its claims where they are false."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import analysis
import cbmcore
from analysis.artefacts import named, verdicts
from analysis.report import command as report
from analysis.stats.answer import answer_of
from sweeps import Arm, Choice, Study
from sweeps.cli.summary import summarise
from sweeps.protocols import AS_PUBLISHED

from support import blobs, invoke, noise, screening, sweep_here, swept

POSITIVE = "<b>melanoma"
KEYS = {"data.ignore": "site", "data.subgroups": "site"}


def answer_in(results):
    (section,) = named(results).values()
    return answer_of(section.main)


@pytest.fixture(scope="module")
def screened(tmp_path_factory):
    arms = [Arm("cbm"), Arm("evidence", {"model.name": "evidence", "model.encoder_hidden": 0, "model.dropout": 0})]
    arms.append(Arm("untrained", {"model.name": "minimal", "train.lr": 1e-7}))
    folder = tmp_path_factory.mktemp("screened")
    return folder, swept(folder, screening(), arms, 2, **KEYS)


def chances(results, run_id, split):
    """Each sample's probability of the disease, and whether it has it."""
    rows = results.predictions.query("run_id == @run_id and split == @split")
    scores = [row.probabilities[list(row.classes).index(POSITIVE)] for row in rows.itertuples()]
    return np.array(scores), (rows.target == POSITIVE).to_numpy(), rows["sample"].to_numpy()


def stored(results, run_id):
    return results.metrics.query("run_id == @run_id and split == 'test'").set_index("metric").value


def test_the_scores_are_scikit_learns_at_a_threshold_of_validations_rate(screened):
    _, results = screened
    for run_id in results.runs.query("arm != 'untrained'").run_id:
        ours, (scores, ill, _) = stored(results, run_id), chances(results, run_id, "val")
        assert [ours.threshold, scores.mean()] == pytest.approx([ill.mean()] * 2)
        scores, ill, _ = chances(results, run_id, "test")
        flagged = scores > ours.threshold
        expected = {
            "sensitivity": metrics.recall_score(ill, flagged),
            "specificity": metrics.recall_score(~ill, ~flagged),
            "positive_predictive_value": metrics.precision_score(ill, flagged),
            "negative_predictive_value": metrics.precision_score(~ill, ~flagged),
            "auroc": metrics.roc_auc_score(ill, scores),
            "positive_average_precision": metrics.average_precision_score(ill, scores),
            "misses": metrics.confusion_matrix(ill, flagged)[1, 0],
            "false_alarms": metrics.confusion_matrix(ill, flagged)[0, 1],
        }
        assert ours[list(expected)].to_dict() == pytest.approx(expected, abs=1e-6)
        assert (ours.majority_sensitivity, ours.majority_specificity, ours.majority_auroc) == (0, 1, 0.5)
        assert ours.concepts_auroc > ours.probe_auroc > 0.75


def test_the_answer_names_the_run_that_export_takes_and_what_it_misses(screened, tmp_path):
    folder, results = screened
    answer = answer_in(results)
    command = answer.export_command(str(folder / "out")).split()
    assert answer.verdict == f"Take {answer.model.arm}."
    assert answer.model.arm != "untrained"
    invoke(*command[1:-1], tmp_path / "named")
    default = cbmcore.Predictor(cbmcore.export(folder / "out", tmp_path / "default"))
    assert default.description == cbmcore.Predictor(tmp_path / "named").description

    run_id = default.description["provenance"]["run_id"]
    scores, ill, samples = chances(results, run_id, "test")
    features = screening().filter(like="feature:").to_numpy()[samples]
    said = np.array([prediction.guess for _, prediction in default.predict_many(features)]) == POSITIVE
    assert said.tolist() == (scores > stored(results, run_id).threshold).tolist() != (scores > 0.5).tolist()

    reason, misses, corrections, _ = answer.sentences()
    missed = np.mean([stored(results, run_id).misses for run_id in answer.model.run_ids])
    assert f"misses {missed:.0f} of {ill.sum()} “{POSITIVE}” (the rarer class)" in misses
    assert "can't tell it from" in reason
    assert "minimal" not in reason
    assert "balanced accuracy" in corrections
    assert results.runs.objective_name.unique().tolist() == ["balanced_score"]


def test_each_concept_and_each_subgroup_has_its_row(screened):
    _, results = screened
    tables, frame = analysis.tables(results), screening()
    concepts = tables["test/by_concept"].query("Model == 'cbm'").set_index("Concept")
    assert concepts.Learnt.to_dict() == {"veil": "yes", "streaks": "yes", "coin": "not learnt"}
    assert concepts.Gain["veil"] > 3
    assert concepts.Gain["coin"] < 1

    rows, expected = tables["test/subgroups"].query("Model == 'cbm'").set_index("Value"), []
    for run_id in results.runs.query("arm == 'cbm'").run_id:
        scores, ill, samples = chances(results, run_id, "test")
        at_c = frame.site[samples].to_numpy() == "C"
        expected.append(100 * metrics.recall_score(ill[at_c], scores[at_c] > stored(results, run_id).threshold))
    assert concepts.Prevalence["veil"] == pytest.approx(100 * frame.veil[samples].mean(), abs=0.05)
    site = rows.loc["C"]
    assert (site.Samples, site.Positives, site["Sensitivity (%)"]) == (
        at_c.sum(),
        ill[at_c].sum(),
        pytest.approx(np.mean(expected)),
    )
    assert site["Specificity (%)"] < rows.loc["A", "Specificity (%)"] - 10
    assert 0 < rows.Samples["<i>D"] < 5
    assert pd.isna(rows["Accuracy (%)"]["<i>D"])


def test_a_wanted_sensitivity_and_another_positive_class_retrain_nothing(tmp_path):
    study = Study("?", [Arm("a")], {"data.name": "table", "model.name": "cbm", "train.lr": 0.03} | KEYS, seeds=1)
    table = tmp_path / "t.csv"
    screening().to_csv(table, index=False)
    (run_id,) = sweep_here(study, tmp_path / "out", data=table).trained
    assert sweep_here(study, tmp_path / "out", data=table, pinned={"data.sensitivity": 0.97}).trained == []
    results = analysis.load(tmp_path / "out")
    (scores, ill, _), threshold = chances(results, run_id, "val"), stored(results, run_id).threshold
    assert (scores[ill] > threshold).all()
    assert "takes 53 positive cases" in answer_in(results).sentences()[2]
    assert sweep_here(study, tmp_path / "out", data=table, pinned={"data.positive": "Benign"}).trained == []
    assert "“benign”, with" in answer_in(analysis.load(tmp_path / "out")).sentences()[1]
    description = json.loads((cbmcore.export(tmp_path / "out", tmp_path / "model") / "model.json").read_text())
    assert description["operating_point"]["positive"] == "benign"
    with pytest.raises(cbmcore.UserError, match=f"no class. The classes are: {POSITIVE}, benign"):
        sweep_here(study, tmp_path / "out", data=table, pinned={"data.positive": "cancer"})


@pytest.mark.parametrize("kind", ["rare class", "equal classes", "number"])
def test_on_noise_no_model_is_called_best(kind, tmp_path):
    frame = noise(600, features=8)
    labels = {"rare class": np.where(frame.index % 25, "well", "ill"), "number": np.sin(frame.index**2.0)}
    results = swept(
        tmp_path, frame.assign(label=labels.get(kind, frame.label)), [Arm("a"), Arm("b", {"model.name": "minimal"})], 2
    )
    answer, constant = answer_in(results), "mean" if kind == "number" else "commonest class"
    assert answer.verdict == f"No model beats always answering the {constant} beyond chance."
    assert not answer.export_command("out")
    assert "best" not in " ".join(verdicts.answer(named(results)["test"]))
    assert "no better than always answering" in invoke("export", tmp_path / "out", "--out", tmp_path / "model")
    assert "Warning: On its test split" in invoke("predict", tmp_path / "model", tmp_path / "table.csv", "--json")


def test_a_regression_that_only_beats_a_misplaced_training_mean_is_not_recommended(tmp_path):
    frame = noise(600, features=4).assign(split=["train"] * 300 + ["val"] * 100 + ["test"] * 200)
    frame["feature:0"] += 0.3 * (frame.split == "test") * 5
    frame["label"] = (frame["feature:0"] + 4 * (frame.split == "test") + 0.1 * frame["feature:1"]).round(4)
    answer = answer_in(swept(tmp_path, frame.assign(red=frame["feature:0"] > 0), [Arm("a")], 2))
    assert answer.comparison.mean(answer.model, "majority_r2") < answer.comparison.mean(answer.model, "r2") < 0
    assert answer.verdict.startswith("No model beats")


def test_what_makes_the_results_void_is_the_first_thing_that_the_report_says(tmp_path):
    frame = screening().drop(columns="site")
    swept(
        tmp_path,
        frame.assign(outcome=frame.label == POSITIVE),
        [Arm("a")],
        1,
        **{"eval.metrics": "", "data.giveaways": "keep"},
    )
    assert report.main([str(tmp_path / "out")]) == 0
    body = (tmp_path / "out/report/index.html").read_text().partition("<body>")[2]
    assert body.index("These results are void") < body.index("equals the target") < body.index("<h1>")
    assert "cbmsweep export" not in body
    assert "best test" not in body
    assert "Warning: Its results are void" in invoke("export", tmp_path / "out", "--out", tmp_path / "model")
    card = (tmp_path / "model/MODEL_CARD.md").read_text()
    assert card.index("results are void") < card.index("## Purpose")
    assert "## Scores" not in card


@pytest.mark.parametrize("known", [0, 0.5])
def test_a_corrected_score_says_how_many_concepts_are_known(known, tmp_path):
    frame = blobs().assign(split=["train"] * 400 + ["val"] * 100 + ["test"] * 100)
    frame.loc[500 + 100 * known :, frame.filter(like="::").columns] = None
    results = swept(tmp_path, frame, [Arm("a")], 1)
    said = "n/a: no concept of a test sample is known" if not known else "Only known concepts count: 50% of them"
    assert said in answer_in(results).sentences()[-1]
    assert (analysis.tables(results)["test/best"]["All corrected"].item() == "n/a") == (not known)


@pytest.mark.parametrize("leaks", [True, False])
def test_a_fall_of_r2_under_corrections_is_said(leaks, tmp_path):
    rng = np.random.default_rng(0)
    shown, hidden = rng.integers(2, size=300), rng.normal(size=300)
    frame = pd.DataFrame({"label": shown + hidden * (1 if leaks else 0.01), "c": shown, "feature:1": hidden})
    frame["feature:0"] = shown + rng.normal(0, 0.4, 300)
    keys = {"model.concept_weight": 0.01 if leaks else 1, "train.epochs": 60} | AS_PUBLISHED
    answer = answer_in(swept(tmp_path, frame, [Arm("a")], 2, **keys))
    assert ("Corrections make it worse" in answer.sentences()[-1]) == leaks
    assert any("make a worse: its R² falls" in caution for caution in verdicts.cautions(answer.comparison)) == leaks


def test_under_folds_each_fold_chooses_its_own_config(tmp_path):
    arm = Arm("a", grid={"train.lr": [0.03, 0.031, 0.032, 0.033], "model.dropout": [0, 0.05]})
    results = swept(tmp_path, blobs(300), [arm], **{"data.folds": 5, "eval.metrics": ""})
    validation = results.metrics.query("split == 'val' and metric == 'score'").merge(results.runs, on="run_id")
    (best,) = analysis.tables(results)["test/best"]["Accuracy (%) runs"]
    for run_ids in (best.split(), answer_in(results).model.run_ids):
        chosen = validation[validation.run_id.isin(run_ids)].sort_values("seed")
        assert chosen.value.tolist() == validation.groupby("seed").value.max().tolist()
        assert len(chosen[["train.lr", "model.dropout"]].drop_duplicates()) > 1


def test_a_search_tries_every_choice_before_it_repeats_one(tmp_path):
    results = swept(
        tmp_path, blobs(120), [Arm("a", search={"model.head_hidden": Choice(0, 4, 16)})], 1, **{"train.epochs": 1}
    )
    assert sorted(results.runs.query("role == 'search'")["model.head_hidden"]) == [0, 4, 16]


def test_the_terminal_ends_with_the_same_answer(table, tmp_path, capsys):
    study = Study("?", [Arm("a")], {"data.name": "table", "model.name": "cbm", "train.lr": 0.03, "train.epochs": 9}, 1)
    summarise(sweep_here(study, tmp_path, data=table), str(tmp_path))
    printed, answer = capsys.readouterr().out, answer_in(analysis.load(tmp_path))
    lines = [answer.verdict, *answer.sentences(), answer.export_command(str(tmp_path)), str(answer.scores().iloc[0, 1])]
    assert answer.verdict == "Take a."
    assert all(line in printed for line in lines)
