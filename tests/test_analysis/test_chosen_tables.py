"""What a researcher picks from their results, and what the report says first."""

import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import analysis
import cbmcore
from analysis.artefacts import named, verdicts
from analysis.report.page import write_report
from cbmcore.store.folder import Folder
from sweeps import Arm, LogUniform, Study
from sweeps.protocols import AS_PUBLISHED

from support import ROOT, blobs, invoke, sweep_here, swept

NAMES = {"matryoshka": "<b>Ours</b> & 100%_|", "cbm": "=CBM"}


def page_of(results, folder):
    write_report(results, Folder(folder))
    return (folder / "index.html").read_text()


def only_section(results):
    (section,) = named(results).values()
    return section


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    arms = [Arm(name, {"model.name": name}, grid={"data.train_fraction": [0.05, 1]}) for name in ("cbm", "matryoshka")]
    return swept(tmp_path_factory.mktemp("paper"), blobs(), arms, **{"eval.policies": "prefix,random,oracle"})


def by_pandas(results, table, arm, query, column):
    runs = results.runs[(results.runs.arm == arm) & (results.runs["data.train_fraction"] == 1)]
    return 100 * table[table.run_id.isin(runs.run_id)].query(query)[column]


def test_a_chosen_table_has_the_stored_values_in_the_chosen_order(results):
    whole = {"data.train_fraction": 1}
    frame = results.table(NAMES, {"macro_f1": "A", ("accuracy", 4): "B"}, split="val", where=whole).to_frame()
    assert frame.Model.tolist() == list(NAMES.values())
    assert list(frame)[1] == "A"
    for column, query in (("A", "metric == 'macro_f1' and level == 8"), ("B", "metric == 'accuracy' and level == 4")):
        values = by_pandas(results, results.metrics, "matryoshka", f"split == 'val' and {query}", "value")
        assert (frame[column][0], frame[f"{column} sd"][0]) == pytest.approx((values.mean(), values.std()))
    assert not isinstance(frame.B[1], float) or np.isnan(frame.B[1])  # A plain CBM has no head for 4 concepts.

    frame = results.table("cbm", {"correction_auc": "A", ("accuracy", 3): "B"}, policy="random", where=whole).to_frame()
    curve = by_pandas(results, results.interventions, "cbm", "policy == 'random' and k == 3", "accuracy")
    area = by_pandas(results, results.metrics, "cbm", "metric == 'correction_auc@random'", "value")
    assert (frame.A[0], frame.B[0]) == pytest.approx((area.mean(), curve.mean()))
    assert len(results.table().to_frame()) == 4


def test_a_users_names_stay_text(results):
    table = results.table(NAMES, {"accuracy": "<i>$x$"}, where={"data.train_fraction": 1})
    assert r"\& 100\%\_" in table.to_latex(caption="50% of $")
    assert r"50\% of \$" in table.to_latex(caption="50% of $")
    assert "<b>Ours" not in table._repr_html_()
    assert "<i>" not in table._repr_html_()
    assert "<b>Ours" not in table.to_markdown().replace(r"\<", "")
    assert r"\|" in table.to_markdown()
    results.curves("random", {"cbm": r"_a $\nope$"}).savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"arms": "cmb"}, "no finished arm 'cmb'. Did you mean 'cbm'"),
        ({"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ({"policy": "coop"}, "no policy 'coop'. They have"),
        ({"where": {"data.train_fraction": 7}}, "no value of data.train_fraction"),
        ({"split": "train"}, "no split or test set 'train'"),
        ({"split": "val", "metrics": "auroc"}, "only where it is the study's --objective"),
    ],
)
def test_a_wrong_choice_is_named(arguments, message, results):
    with pytest.raises(analysis.ResultsError, match=message):
        results.table(**arguments)


def test_curves_are_the_stored_means_with_a_band_of_one_deviation(results):
    (axes,) = results.curves("random", ["cbm"], where={"data.train_fraction": 1}).axes
    stored = by_pandas(results, results.interventions, "cbm", "policy == 'random'", "accuracy").to_numpy().reshape(3, 9)
    np.testing.assert_allclose(axes.lines[0].get_ydata(), stored.mean(0), rtol=1e-5)
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert heights.max() == pytest.approx((stored.mean(0) + stored.std(0, ddof=1)).max(), rel=1e-5)
    (axes,) = results.curves(against="data.train_fraction").axes
    assert [list(line.get_xdata()) for line in axes.lines] == [[0.05, 1], [0.05, 1]]


def test_curves_against_cost_end_at_the_total_cost(tmp_path):
    (tmp_path / "costs.csv").write_text("concept,cost\na::c0,5\n")
    results = swept(tmp_path, blobs(), [Arm("cbm")], seeds=1, **{"eval.costs": str(tmp_path / "costs.csv")})
    by_cost, by_count = (results.curves(against=axis).axes[0].lines[0] for axis in ("cost", None))
    assert sorted(np.diff(by_cost.get_xdata())) == [1] * 7 + [5]
    assert by_cost.get_ydata().tolist() == by_count.get_ydata().tolist()


def test_the_report_lists_the_papers_that_its_runs_used(results, tmp_path):
    write_report(results, Folder(tmp_path))
    cited = (tmp_path / "index.html").read_text().partition("What to cite")[2]
    assert "Koh et al." in cited
    assert "Matryoshka Concept Bottleneck Models" in cited
    assert "Havasi" not in cited


def test_a_data_grid_is_one_section_that_says_whether_the_test_set_stayed(results, tmp_path):
    section = only_section(results)
    assert section.main.first["data.train_fraction"] == 1
    table = analysis.tables(results)["test/against_train_fraction"]
    assert len(table) == 4
    assert (table.Change.dropna() < -5).sum() == 2
    assert "As data.train_fraction goes from 1 to 0.05, accuracy goes from" in verdicts.answer(section)[-1]
    other = swept(tmp_path, blobs(), [Arm("a", grid={"data.split_seed": [0, 1]})], seeds=1)
    for name, own, is_same in (("same", results, True), ("other", other, False)):
        text = page_of(own, tmp_path / name)
        assert ("scored on the same test samples" in text, "The test samples differ" in text) == (is_same, not is_same)


def test_a_built_in_datasets_mistakes_are_stored_as_small_pictures(tmp_path):
    base = {"data.name": "toy_birds", "data.samples": 240, "data.max_classes": 4, "train.epochs": 1}
    sweep_here(Study("?", [Arm("a", {"model.name": "cbm"})], base, 1), tmp_path)
    assert Image.open(io.BytesIO(analysis.load(tmp_path).read("mistakes").image[0])).format == "JPEG"


@pytest.mark.parametrize(
    ("rate", "seeds", "words"), [(1e-6, 3, "is more than"), (0.04, 3, "could explain"), (1e-6, 1, "two seeds")]
)
def test_the_answer_says_whether_a_lead_is_real(rate, seeds, words, tmp_path):
    results = swept(tmp_path, blobs(), [Arm("a"), Arm("b", {"train.lr": rate})], seeds=seeds)
    sentence = verdicts.answer(only_section(results))[0]
    frame = results.table(metrics={"accuracy": "A"}).to_frame().sort_values("A")
    assert sentence.startswith(f"{frame.Model.iloc[-1]} has the best test accuracy, {frame.A.iloc[-1]:.1f}%")
    assert words in sentence


@pytest.mark.parametrize("leaks", [True, False])
def test_a_model_that_corrections_make_worse_is_flagged(leaks, tmp_path):
    bits = np.random.default_rng(0).integers(2, size=(900, 2))
    frame = pd.DataFrame(
        {"c": bits[:, 0], "label": bits[:, int(leaks)], "feature:0": bits[:, 0], "feature:1": bits[:, 1]}
    )
    section = only_section(
        swept(
            tmp_path,
            frame,
            [Arm("a", {"model.concept_weight": 0.01} | AS_PUBLISHED)],
            **{"data.group": "none", "data.giveaways": "keep"},
        )
    )
    assert any("Corrections make a worse" in caution for caution in verdicts.cautions(section.main)) == leaks


def test_a_last_best_epoch_and_a_winner_at_an_edge_are_flagged(tmp_path):
    arms = [
        Arm("short", {"train.epochs": 3, "train.schedule": "constant", "train.lr": 0.05}),
        Arm("long", {"train.epochs": 40}),
    ]
    searched = Arm("searched", search={"train.lr": LogUniform(1e-3, 1e-1)})
    results = swept(tmp_path, blobs(), [*arms, searched], seeds=1)
    (caution,) = [text for text in verdicts.cautions(only_section(results).main) if "last epoch" in text]
    assert "short (1 of 1 seeds)" in caution
    assert "long" not in caution
    for value, is_flagged in ((0.099, True), (0.01, False), (0.00101, True)):
        runs = results.runs.copy()
        runs.loc[runs.arm == "searched", "train.lr"] = value
        cautions = verdicts.cautions(only_section(replace(results, runs=runs)).main)
        assert any("searched chose the edge of a range" in text for text in cautions) == is_flagged


def test_the_shown_mistakes_are_mistakes_and_their_corrections_mend_them(results, tmp_path):
    run_id = results.runs.query("arm == 'cbm' and `data.train_fraction` == 1").run_id.iloc[0]
    run = cbmcore.open_run(results.files[run_id].folder.location, run_id)
    model, dataset = cbmcore.Predictor(cbmcore.export(run, tmp_path, trust="full")), run.dataset
    mistakes = results.read("mistakes", [run_id])
    assert len(mistakes) == 4
    for row in mistakes.itertuples():
        truth = dict(zip([c.name for c in dataset.concepts], dataset.concept_values[row.sample] == 1, strict=True))
        plain = model.predict(dataset.inputs.values[row.sample])
        assert row.predicted == plain.guess != row.target == dataset.target.values[dataset.labels[row.sample]]
        assert {c["concept"] for c in json.loads(row.wrong)} == {
            c.name for c in plain.concepts if c.value != truth[c.name]
        }
        names = json.loads(row.mended_by)
        given = {name: truth[name] for name in names} if isinstance(names, list) else truth
        assert (model.predict(dataset.inputs.values[row.sample], given).guess == row.target) == (names is not None)
    assert mistakes.mended_by.str.startswith("[").any()


POLICY_STUDY = """
import cbmcore
from sweeps import Arm, LogUniform, Study

@cbmcore.register_policy("mine", oracle=True)
def mine(seen, corrected):
    return {scores}

arm = Arm("a", {{"model.name": "cbm"}}, search={{"train.lr": LogUniform(0.01, 0.1)}})
STUDY = Study("?", [arm], {{"data.name": "table", "train.epochs": 4}}, 1, samples=2)
"""


def test_an_own_policy_is_an_objective_is_added_later_and_is_checked_before_any_training(table, tmp_path):
    file = tmp_path / "policy_study.py"
    file.write_text(POLICY_STUDY.format(scores="seen.confidence[0]"))
    with pytest.raises(cbmcore.UserError, match="'mine' can't be used: it returned shape"):
        sweep_here(file, tmp_path / "out", data=table, objective=("correction_auc@mine",))
    assert not (tmp_path / "out/runs").exists()
    file.write_text(POLICY_STUDY.format(scores="(seen.answers - seen.probabilities).abs()"))
    sweep_here(file, tmp_path / "out", data=table, objective=("correction_auc@mine",))
    invoke("evaluate", tmp_path / "out", "--policy", "mine:group:error=0.1", "--study", file)
    results = analysis.load(tmp_path / "out")
    areas = results.metrics.query("metric == 'correction_auc@mine' and split == 'val'")
    assert dict(zip(areas.run_id, areas.value, strict=True)) == dict(
        zip(results.runs.run_id, results.runs.objective, strict=True)
    )
    assert "mine:group:error=0.1 (oracle)" in str(results.table(policy="mine:group:error=0.1"))


@pytest.mark.slow
def test_the_small_paper_runs_and_compiles(tmp_path, monkeypatch):
    file = ROOT / "examples/small_paper.py"
    assert len(file.read_text().splitlines()) < 120
    done = subprocess.run([sys.executable, file, "smoke"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    out = tmp_path / "results/small_paper"
    assert all(name in (out / "table.tex").read_text() for name in ("CBM", "CEM", "Ours", "sway"))
    assert (out / "policies.pdf").stat().st_size > 5000 < (out / "data.pdf").stat().st_size
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=out, check=True, capture_output=True)
