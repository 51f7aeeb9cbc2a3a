import re
import shutil
import subprocess
from html.parser import HTMLParser

import pandas as pd
import pytest

import analysis
import cbmcore
from analysis.artefacts import chapters, named
from analysis.render.latex import to_latex
from analysis.report import command as report
from sweeps import Arm, Study

from support import blobs, sweep_here

AWKWARD = ["has_size::large_(16_-_32_in)", "<b>&%", "=SUM(A1)", r"$x^2$ \input{a} #~|*", "[é]"]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.texts, self.sources = [], []
        self.feed(file.read_text())

    def handle_data(self, data):
        self.texts.append(data.strip())

    def handle_starttag(self, tag, attributes):
        self.sources += [value for name, value in attributes if name == "src"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    frame = blobs()
    frame.rename(columns=dict(zip(frame.columns[1:], AWKWARD, strict=False))).to_csv(folder / "table.csv", index=False)
    arms = [
        Arm("<i>$a_1$ & b", {"model.name": "matryoshka"}, grid={"model.dropout": [0, 0.5]}),
        Arm("vanilla", {"model.name": "vanilla"}),
    ]
    base = {
        "data.name": "table",
        "train.epochs": 3,
        "eval.metrics": "cka,urr,stopping_rule,ordering",
        "eval.policies": "prefix",
    }
    study = Study("?", [*arms, Arm("unstarted", {"model.name": "cbm"})], base, seeds=2, papers=("Matryoshka",))

    def interrupt(schedule):
        if len(schedule.outcomes) == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep_here(study, folder / "results/sweep", data=folder / "table.csv", before_each=interrupt)
    assert report.main([str(folder / "results")]) == 0
    return folder / "results/report"


def test_the_page_is_self_contained_and_shows_what_is_missing(written):
    page = Page(written / "index.html")
    assert page.sources
    assert all(source.startswith("data:image/png") for source in page.sources)
    assert {"unstarted", "missing", "n/a"} <= set(page.texts)
    assert all(text in " ".join(page.texts) for text in ("2 missing", "n/a for vanilla: it predicts no concepts"))
    assert {file.suffix for file in written.glob("test/*/budget.*")} == {".png", ".pdf", ".csv"}


def test_a_plots_csv_has_its_tables_numbers_and_an_interval_is_two_numbers(written):
    table = pd.read_csv(written / "test/tables/matryoshka_table_2.csv")
    points = pd.read_csv(written / "test/figures/budget.csv").query("panel == 'Predicted concepts'")
    both = points.merge(table, left_on=["series", "x"], right_on=["Model", "Level"])
    assert both.x.tolist() == [2, 4, 8]
    assert both.y.tolist() == pytest.approx(both["Accuracy (%)"].tolist())
    for file in written.glob("test/*/*.csv"):
        assert not re.search(r"\d to -?\d|\d ± \d", file.read_text()), file.name
    costs = pd.read_csv(written / "test/tables/expected_cost.csv")
    assert (costs["95% interval low"] <= costs["Expected cost"] + 0.05).all()


def test_each_head_and_the_lookup_table_have_the_cost_that_the_stored_predictions_give(written):
    """The blobs' classes follow from their concepts, so the cost of a lookup is where its prefix is unique."""
    results = analysis.load(written.parent)
    costs = pd.read_csv(written / "test/tables/expected_cost.csv")
    assert costs.Head.tolist() == ["matched", "full", "matched", "full", "none"]
    run_ids = named(results)["test"].main.ranked[0].run_ids
    frame = pd.read_csv(written.parent.parent / "table.csv")
    order = results.ranking[results.ranking.run_id == run_ids[0]].sort_values("rank").concept.tolist()
    train = frame.iloc[cbmcore.load("table", written.parent.parent / "table.csv").rows("train")]
    lookup_cost = {}
    for level in (8, 4, 2):
        answers = train.groupby(order[:level]).label.agg(lambda labels: labels.mode()[0])
        lookup_cost |= dict.fromkeys(answers, level)
    wrong = results.predictions.query("run_id in @run_ids and split == 'test' and level == 8 and target != predicted")
    expected = wrong.target.astype(str).map(lookup_cost).groupby(wrong.run_id, observed=True).mean().mean()
    assert costs["Expected cost"].iloc[-1] == pytest.approx(expected, abs=0.06)


def test_names_stay_text_in_every_format(written):
    assert set(AWKWARD) <= set(Page(written / "index.html").texts)
    assert "'=SUM(A1)" in pd.read_csv(written / "test/tables/ranking.csv").Concept.tolist()
    assert r"\<b\>\&%" in (written / "test/tables/ranking.md").read_text()
    assert r"\textless{}b\textgreater{}\&\%" in (written / "test/tables/ranking.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_table_compiles(written, tmp_path):
    body = "\\clearpage\n".join(file.read_text() for file in written.glob("*/tables/*.tex"))
    long = to_latex(
        pd.DataFrame({"Concept": [f"c{i}" for i in range(112)], "Note": ["word " * (i % 20) for i in range(112)]}),
        "Long",
        "A caption. " * 40,
        "a b%/key_1",
    )
    assert re.findall(r"^c(\d+) ", long, re.MULTILINE) == list(map(str, range(112)))
    body += long + r"\ref{tab:a-b-/key_1}"
    (tmp_path / "all.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stdout[-2000:]
    assert "too large" not in done.stdout, done.stdout[-2000:]
    assert r"\newlabel{tab:a-b-/key_1}" in (tmp_path / "all.aux").read_text()


def test_a_cell_is_the_mean_of_the_runs_that_it_names(written):
    cells, metrics = (
        pd.read_csv(written / "test/tables/matryoshka_table_2.csv"),
        pd.read_parquet(written.parent / "sweep/metrics"),
    )
    for _, row in cells.iterrows():
        own = metrics[metrics.run_id.isin(row["Accuracy (%) runs"].split()) & (metrics.level == row.Level)].query(
            "split == 'test' and metric == 'accuracy'"
        )
        assert row[["Accuracy (%)", "Accuracy (%) sd", "Accuracy (%) n"]].tolist() == pytest.approx(
            [100 * own.value.mean(), 100 * own.value.std(), 2]
        )


def test_several_folders_one_of_them_empty_damaged_or_on_other_data(written, table, tmp_path, capsys):
    assert report.main([str(tmp_path)]) == 2
    assert "holds no finished runs" in capsys.readouterr().err
    copy = shutil.copytree(written.parent / "sweep", tmp_path / "copy")
    next(copy.glob("runs/*")).write_text("damaged")
    sweep_here(
        Study("?", [Arm("cbm", {"model.name": "cbm"})], {"data.name": "table", "train.epochs": 1}, seeds=1),
        tmp_path / "other",
        data=table,
    )
    results = analysis.load(written.parent / "sweep", copy, tmp_path / "other", tmp_path / "absent")
    assert (len(results.runs), len(results.problems)) == (7, 2)
    assert not results.metrics.duplicated(["run_id", "split", "metric", "level"]).any()
    assert len({name.partition("/")[0] for name in analysis.tables(results)}) == 2


def test_published_figures_are_labelled_and_a_different_protocol_is_stated(generated, tmp_path):
    sweep_here(
        "matryoshka_cub", tmp_path, data=generated("cub"), arms=("matryoshka",), pinned={"backbone.pretrained": False}
    )
    table = chapters(named(analysis.load(tmp_path))["matryoshka_cub"])["Models"][3]
    assert table.cells["Published accuracy"].tolist() == ["40.94", "63.24", "70.33", "71.80", "73.21", "73.20"]
    assert all(
        text in table.caption
        for text in ("no reproduction", "6 of 200 classes", "resnet18, not inception_v3", "a frozen backbone")
    )


def test_the_papers_own_config_is_in_its_figures_whichever_arm_wins(generated, tmp_path):
    sweep_here("matryoshka_cub", tmp_path, data=generated("cub"), pinned={"backbone.pretrained": False})
    results = analysis.load(tmp_path)
    tables, figures = analysis.tables(results), analysis.figures(results)
    assert {"matryoshka", "efficient", "flat 16"} <= {
        name.split(" (")[0] for name in tables["matryoshka_cub/best"].Model
    }
    decay = tables["matryoshka_cub/decay_per_concept"]
    assert decay.Model[decay["Published rate"].notna()].tolist() == ["matryoshka"]
    for number in (2, 3):
        titles = [axes.get_title() for axes in figures[f"matryoshka_cub/matryoshka_figure_{number}"].axes]
        assert {"matryoshka", "sequential"} <= set(titles)
    assert "matryoshka" in figures["matryoshka_cub/matryoshka_figure_5"].axes[0].get_legend_handles_labels()[1]
    curves = figures["matryoshka_cub/corrections"].axes[0].lines
    assert curves[-1].get_label().startswith("lookup table")
    assert len(curves[-1].get_xdata()) == max(len(curve.get_xdata()) for curve in curves)


@pytest.mark.filterwarnings("error:constrained_layout")
def test_labels_that_name_many_keys_leave_the_figures_room(table, tmp_path):
    keys = {"model.concept_weight": 0.1234, "model.prototype_scale": 2.345, "model.ib_weight": 0.4567}
    arm = Arm("minimal_matryoshka", grid={key: [value, 2 * value] for key, value in keys.items()})
    base = {"data.name": "table", "model.name": arm.name, "train.epochs": 1, "eval.metrics": "cka,ois"}
    sweep_here(Study("?", [arm], base, seeds=1), tmp_path, data=table)
    for figure in analysis.figures(analysis.load(tmp_path)).values():
        figure.draw_without_rendering()
        assert all(
            axes.get_position().width * figure.get_figwidth() > 1.5
            for axes in figure.axes
            if axes.get_label() != "<colorbar>"
        )


def test_the_minimal_papers_tables_have_a_column_for_each_dataset(generated, tmp_path):
    pinned = {"backbone.pretrained": False, "eval.metrics": "urr,cka", "eval.policies": "prefix"}
    by_authors = pinned | {"data.keep_groups": 27, "eval.metrics": "urr,urr_authors,cka"}
    sweep_here("minimal_cub", tmp_path / "cub", data=generated("cub"), arms=("cbm", "minimal"), pinned=by_authors)
    assert not any(name.startswith("across") for name in analysis.tables(analysis.load(tmp_path)))
    sweep_here("minimal_awa2", tmp_path / "awa2", data=generated("awa2"), arms=("minimal",), pinned=pinned)

    results = analysis.load(tmp_path)
    table = analysis.tables(results)["across_datasets/minimal_table_3"].set_index("Model")
    assert table.index.tolist() == ["cbm", *(f"minimal ({strength} γ)" for strength in ("low", "medium", "high"))]
    assert table["Published CUB"].tolist() == [3.8, 3.4, 2.8, 2.4]
    assert table["Published CUB sd"].tolist() == [0.8, 0.9, 0.8, 1.0]
    assert table["CUB, authors' estimator"].notna().all()
    assert "Published AwA2" not in table
    assert pd.isna(table.loc["cbm", "AwA2"])
    (run_id,) = results.runs.query("study == 'minimal_awa2' and `model.ib_weight` == 0.3").run_id
    stored = results.metrics[results.metrics.run_id == run_id].query("metric == 'urr_task'").value.item()
    assert table.loc["minimal (high γ)", ["AwA2", "AwA2 runs"]].tolist() == [pytest.approx(100 * stored), run_id]

    assert report.main([str(tmp_path)]) == 0
    assert "Across datasets" in Page(tmp_path / "report/index.html").texts
    text = (tmp_path / "report/across_datasets/tables/minimal_table_3.tex").read_text()
    assert all(part in text for part in ("missing", "0.05, 0.1, 0.3 on CUB", "CUB: This is no reproduction"))


def test_an_objective_that_is_no_share_is_not_shown_in_percent(table, tmp_path):
    base = {"data.name": "table", "train.epochs": 1}
    sweep_here(Study("?", [Arm("cbm", {"model.name": "cbm"})], base, seeds=1, objective="cka"), tmp_path, data=table)
    results = analysis.load(tmp_path)
    assert analysis.tables(results)["test/best"]["Selection score"].item() == results.runs.objective.item()


def test_rounded_figures_keep_their_digits(written):
    rows = [line.split(" | ") for line in (written / "test/tables/ranking.md").read_text().splitlines()[4:]]
    assert rows[0][4] == "0.0000 |"
    assert all(re.fullmatch(r"-?\d\.\d{4}", row[2]) for row in rows)
