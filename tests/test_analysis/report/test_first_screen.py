"""The answer that opens a report: its figures against scikit-learn's, and its claims where they are false."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import analysis
import cbmcore
from analysis.artefacts import named, verdicts
from analysis.report import command as report
from analysis.stats.answer import answer_of
from analysis.stats.scoreboard import scoreboard, setting_of, state_of
from analysis.stats.summary import winners
from sweeps import Arm, Choice, Study
from sweeps.cli.summary import summarise
from sweeps.protocols import AS_PUBLISHED

from support import Interrupted, blobs, interrupt_after, invoke, noise, screening, sweep_here, swept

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
    assert answer.verdict.startswith(f"Validation chose {answer.model.arm}, and on test it ties with the runner-up")
    assert answer.model.arm != "untrained"
    invoke(*command[1:-1], tmp_path / "named")
    default = cbmcore.Predictor(cbmcore.export(folder / "out", tmp_path / "default"))
    assert default.description == cbmcore.Predictor(tmp_path / "named").description

    run_id = default.description["provenance"]["run_id"]
    scores, ill, samples = chances(results, run_id, "test")
    features = screening().filter(like="feature:").to_numpy()[samples]
    said = np.array([prediction.guess for _, prediction in default.predict_many(features)]) == POSITIVE
    assert said.tolist() == (scores > stored(results, run_id).threshold).tolist() != (scores > 0.5).tolist()

    *_, misses, corrections, _ = answer.sentences()
    missed = np.mean([stored(results, run_id).misses for run_id in answer.model.run_ids])
    assert f"misses {missed:.0f} of {ill.sum()} “{POSITIVE}” (the rarer class)" in misses
    assert "untrained" not in " ".join([answer.verdict, *answer.sentences()])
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
    assert "takes 53 positive cases" in answer_in(results).sentences()[1]
    assert sweep_here(study, tmp_path / "out", data=table, pinned={"data.positive": "Benign"}).trained == []
    assert "“benign”, with" in answer_in(analysis.load(tmp_path / "out")).sentences()[0]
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
    lines = [
        answer.verdict,
        *answer.sentences(),
        answer.export_command(str(tmp_path)),
        str(scoreboard(answer).iloc[0, 2]),
    ]
    assert answer.verdict == "Only a was tried."
    assert all(line in printed for line in lines)


def test_the_verdict_gives_the_margin_and_calls_only_a_real_lead_one(tmp_path):
    arms = [Arm("good"), Arm("twin", {"train.lr": 0.031}), Arm("poor", {"train.lr": 1e-3})]
    results = swept(tmp_path, blobs(), arms)
    tie = answer_in(results)
    accuracy = results.metrics.query("split == 'test' and metric == 'accuracy'").merge(results.runs, on="run_id")
    means = 100 * accuracy.groupby("arm").value.mean()
    margin = means[tie.model.arm] - means[tie.runner_up.arm]
    assert {tie.model.arm, tie.runner_up.arm} == {"good", "twin"}
    assert f"ties with the runner-up, {tie.runner_up.arm}: {margin:+z.1f} points of test accuracy (95%" in tie.verdict
    assert not any(getattr(cell, "bold", False) for cell in scoreboard(tie).to_numpy().ravel())

    lead = answer_in(swept(tmp_path, blobs(), arms[::2]))
    assert lead.verdict.startswith("Validation chose good, and on test it beats the runner-up, poor: +")
    assert [cell.bold for cell in scoreboard(lead)["Accuracy (%)"][:2]] == [True, False]
    assert "takes two seeds" in answer_in(swept(tmp_path, blobs(), arms[::2], seeds=1)).verdict


def test_the_verdict_says_when_the_runner_up_is_ahead_on_test(tmp_path):
    """A shortcut gives the class away on train and validation, and is noise on test."""
    frame = blobs(900).assign(split=["train"] * 500 + ["val"] * 150 + ["test"] * 250)
    shortcut = np.where(frame.split == "test", np.random.default_rng(0).integers(8, size=900), frame.index % 8)
    for value in range(8):
        frame[f"feature:shortcut {value}"] = (shortcut == value) + np.random.default_rng(value).normal(0, 0.05, 900)

    @cbmcore.register_loss("blind")
    def blind(model, state, batch):
        (weight,) = (p for p in model.parameters() if p.shape[-1] == 20)
        return 10 * weight[:, 12:].square().sum()

    arms = [Arm("keen"), Arm("blind", {"model.extra_loss": "blind"})]
    answer = answer_in(swept(tmp_path, frame, arms, **{"data.giveaways": "keep"}))
    assert answer.verdict.startswith("Validation chose keen, but on test it is behind the runner-up, blind: -")


def test_one_printed_score_ranks_flat_and_nested_models_everywhere(tmp_path):
    arms = [
        Arm("nested", {"model.name": "matryoshka"}),
        Arm("flat", {"train.lr": 0.006}),
        Arm("none", {"model.name": "probe"}),
    ]
    results = swept(tmp_path, blobs(), arms)
    validation = results.metrics.query("split == 'val' and level == 8").merge(results.runs, on="run_id")
    means = 100 * validation.pivot_table("value", "arm", "metric", observed=True)
    expected = (means.accuracy + means.corrected_accuracy) / 2
    table = scoreboard(answer_in(results))
    assert table.Model.tolist() == ["nested", "flat", "none", "Commonest class", "Linear probe", "True concepts"]
    assert list(map(str, table["Selection score (%)"][:3])) == [f"{expected.nested:.1f}", f"{expected.flat:.1f}", "n/a"]
    assert winners(results).arm.tolist() == table.Model[:3].tolist()
    exported = invoke("export", tmp_path / "out", "--out", tmp_path / "model")
    assert f"of nested that has the best selection score, {expected.nested:.1f}%" in exported


@pytest.mark.parametrize("concepts", [2, 8])
def test_a_winner_that_leans_on_its_side_channel_says_so(concepts, tmp_path):
    frame = blobs()
    frame[[f"feature:{j}" for j in range(8)]] += 12 * frame.filter(like="::").to_numpy()  # Every concept is plain.
    frame = frame.drop(columns=frame.filter(like="::").columns[concepts:])
    keys = {"model.name": "evidence", "model.encoder_hidden": 0, "model.dropout": 0, "train.epochs": 30}
    results = swept(tmp_path, frame, [Arm("e", keys)], 2)
    shut = 100 * results.metrics.query("split == 'test' and metric == 'shut_accuracy'").value.mean()
    sentence = answer_in(results).sentences()[0]
    assert sentence.endswith(f"with that shut, its accuracy is {shut:.1f}%.")
    assert ("leans on" in sentence) == (concepts == 2)


@pytest.mark.parametrize("metric", ["accuracy", "corrected_accuracy"])
def test_it_says_when_another_arm_is_clearly_better_under_corrections(metric, tmp_path):
    leaky = {"model.concept_weight": 1e-4, "train.epochs": 25} | AS_PUBLISHED
    arms = [Arm("leaky", leaky), Arm("sound", {"model.concept_weight": 1, "train.epochs": 7})]
    blobs(1200).to_csv(tmp_path / "t.csv", index=False)
    base = {"data.name": "table", "model.name": "cbm", "train.lr": 0.02, "eval.policies": "prefix"}
    sweep_here(Study("?", arms, base, 6, objective=metric), tmp_path / "out", data=tmp_path / "t.csv")
    said = " ".join(answer_in(analysis.load(tmp_path / "out")).sentences())
    assert ("After 4 answers from a perfect expert, sound is clearly better" in said) == (metric == "accuracy")


def test_the_first_lines_say_what_was_run_and_whether_it_has_ended(table, tmp_path):
    base = {"data.name": "table", "data.title": "Blobs", "model.name": "cbm", "train.epochs": 2}
    study = Study("?", [Arm("a")], base, 3)
    with pytest.raises(Interrupted):
        sweep_here(study, tmp_path, data=table, before_each=interrupt_after(2))
    assert "is unfinished, with 1 run still to do" in state_of(answer_in(analysis.load(tmp_path)).comparison)
    sweep_here(study, tmp_path, data=table)
    comparison = answer_in(analysis.load(tmp_path)).comparison
    train, val, test = (len(cbmcore.load("table", table).rows(split)) for split in ("train", "val", "test"))
    assert state_of(comparison) == ""
    assert setting_of(comparison) == (
        f"Data: Blobs, with 8 classes and 8 concepts; {train} training, {val} validation and {test} test samples. "
        "Encoder: none, since the inputs are features. Budget: no search, and 3 seeds of 2 epochs for each reported "
        "config."
    )
    sweep_here(study, tmp_path, data=table, grid={"train.lr": [0.003, 1e30]})
    assert "has 3 runs that failed or diverged" in state_of(answer_in(analysis.load(tmp_path)).comparison)


def test_the_links_to_the_studies_name_their_datasets_as_text(table, tmp_path):
    for name, title in (("first", "Blobs"), ("second", "<b>Spots")):
        base = {"data.name": "table", "data.title": title, "model.name": "cbm", "train.epochs": 1}
        sweep_here(Study("?", [Arm("cbm")], base, 1, name=name), tmp_path / name, data=table)
    invoke("report", tmp_path / "first", tmp_path / "second", "--out", tmp_path / "report")
    links = re.findall(r">(\w+, on .*?)</a>", (tmp_path / "report/index.html").read_text())
    assert links == ["first, on Blobs", "second, on &lt;b&gt;Spots"]
