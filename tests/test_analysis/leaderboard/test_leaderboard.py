"""The benchmark from its sweep to its page."""

import re
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image

import analysis
import cbmcore
from analysis.leaderboard import views
from analysis.leaderboard.board import boards
from analysis.leaderboard.entrants import AXES
from analysis.leaderboard.page import page
from analysis.leaderboard.scoring import entries_of, reached_the_limit
from analysis.leaderboard.shipped import SHIPPED, read_shipped, to_parquet
from analysis.report import command as report
from analysis.stats.cells import Difference
from analysis.stats.comparison import comparisons
from cbmcore.built_in import MODELS
from cbmcore.config.registry import is_builtin
from cbmcore.models.protocol import Correction
from cbmcore.store.record import ModelKind
from sweeps import Arm, Study
from sweeps.benchmark import ENTRANTS, PROTOCOL, TASKS, benchmark_of
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study import pick
from sweeps.engine.planning.study_files import StudyFile, find_study
from sweeps.engine.scheduling.schedule import State

from support import ROOT, SAMPLES, blobs, model_config, sweep_here, with_people

WITHOUT_CONCEPTS = {"after_1", "after_4", "before", "accuracy"}
BYPASS = {"bypass", "corrected_bypass"}


def expected_axes(entrant):
    if entrant.kind == ModelKind.UNCORRECTABLE:
        return WITHOUT_CONCEPTS
    axes = AXES.keys() - BYPASS if entrant.kind == ModelKind.CONTROL else AXES.keys()
    return axes - {"noisy_area"} if entrant.task == "cebab" else axes


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    """In two parts, as a user with little time would run it."""
    out = tmp_path_factory.mktemp("benchmark")
    first = sweep_here("benchmark", out, arms=("cbm",))
    rest = sweep_here("benchmark", out, arms=("toy birds",))
    assert first.trained
    assert set(first.trained).isdisjoint(rest.trained)
    return analysis.load(out)


@pytest.mark.slow
def test_every_model_gets_every_axis_or_a_reason_under_one_setting(smoke):
    entrants = entries_of(smoke).entrants
    assert [entrant.model for entrant in entrants] == list(ENTRANTS)
    for entrant in entrants:
        assert entrant.scores.keys() - BYPASS == (expected_axes(entrant) - BYPASS if entrant.setting else set())
        assert entrant.absent or "area" in entrant.scores
    assert len({entrant.setting for entrant in entrants if entrant.setting}) == 1


@pytest.mark.parametrize(("flags", "reason"), [({}, ""), ({"samples": 2}, "its search budget is 2, not 1")])
@pytest.mark.slow
def test_a_new_model_stands_beside_the_shipped_ones_only_under_their_setting(
    flags, reason, smoke, tmp_path, monkeypatch
):
    shipped = tmp_path / "shipped.parquet"
    shipped.write_bytes(to_parquet(entries_of(smoke)))
    monkeypatch.setattr(views, "SHIPPED", shipped)
    cbmcore.register_model("mine")(Mine)
    schedule = sweep_here(benchmark_of("mine"), tmp_path / "out", **flags)
    assert {run.job.config["model.name"] for run in schedule.runs_in(State.SETTLED)} == {"mine"}
    artefacts, notices = views.leaderboard_of(analysis.load(tmp_path / "out"))
    assert "mine" in set(artefacts[-1].cells.Model)
    assert ("mixcem" in set(artefacts[-1].cells.Model)) == (not reason)
    assert any("aren't set beside mine" in notice and reason in notice for notice in notices) == bool(reason)
    if not reason:
        assert report.main([str(tmp_path / "out")]) == 0
        assert "mixcem" in (tmp_path / "out/report/leaderboard/tables/toy_birds.md").read_text()


class Mine(MODELS["hybrid"]):
    pass


@pytest.mark.parametrize(("folder", "protocol"), [("v2/benchmark", 1), ("v3/benchmark", 2)])
def test_results_of_an_earlier_protocol_report_alone_and_say_what_to_run(folder, protocol, tmp_path):
    store = shutil.copytree(SAMPLES / folder, tmp_path / "store")
    tables, notices = views.leaderboard_of(analysis.load(store))
    assert len(tables) == (protocol == 2)  # The training of protocol 1's runs is outdated.
    for table in tables:
        assert [name for name in table.cells.Model if name in ENTRANTS] == ["cbm"]
        assert all(0 < table.cells.iloc[0][title].mean <= 100 for title in ("Area", "Area, noise", "Accuracy"))
    assert f"protocol is benchmark {protocol}, not benchmark 3" in notices[0]
    assert "command again" in notices[0]
    assert report.main([str(store)]) == 0
    assert "cbm on toy birds" in (store / "report/index.html").read_text()


@pytest.fixture(scope="module")
def on_people(tmp_path_factory):
    """A small benchmark on a table with answer rates. `hasty` gets too few epochs."""
    folder = tmp_path_factory.mktemp("people")
    with_people(folder, 900)
    base = {"data.name": "table", "train.epochs": 30, "train.lr": 0.03, "train.patience": 2, "eval.metrics": ""}
    base |= {"eval.policies": "interview:rates,random:group,counted_random:group", "eval.details": False}
    configs = {
        "probe": ({"model.name": "probe"}, ModelKind.CONTROL),
        "cbm": ({"model.name": "cbm"}, ModelKind.BOTTLENECK),
        "hasty": ({"model.name": "cbm", "train.epochs": 2}, ModelKind.BOTTLENECK),
    }
    arms = [
        Arm(f"{name} on blobs", {"data.name": "table"} | config, task="blobs", data="people.yaml", kind=kind)
        for name, (config, kind) in configs.items()
    ]
    sweep_here(Study("?", arms, base, protocol=PROTOCOL), folder / "out", data=folder)
    return analysis.load(folder / "out")


def test_a_lead_from_the_shipped_means_is_that_from_the_whole_store_or_a_little_wider(on_people):
    (comparison,) = comparisons(on_people)
    cells = {v.arm: comparison.point_of_curve(v, "interview:rates", 4) for v in comparison.variants}
    exact = Difference.paired(cells["cbm on blobs"], cells["probe on blobs"])
    lead = boards(entries_of(on_people), None)[0][0].leads("after_4")["cbm"]
    assert lead.mean == pytest.approx(exact.mean)
    assert 0.99 <= (lead.high - lead.low) / (exact.high - exact.low) < 1.4
    assert not [policy for policy in comparison.policies if policy.label == "confidence:rates"]


def test_a_model_that_the_limit_on_epochs_stopped_has_a_handicap(on_people):
    handicaps = {entrant.model: entrant.handicap for entrant in entries_of(on_people).entrants}
    assert handicaps == {"probe": "", "cbm": "", "hasty": "it was still improving after 2 epochs"}


@pytest.mark.parametrize(
    ("stretches", "is_at_the_limit"),
    [
        ([(1, 79)], False),
        ([(1, 80)], True),
        ([(1, 97), (101, 113)], False),  # A warm-up of 20, then 77 epochs of concepts, and then the head.
        ([(1, 111)], True),
        ([(1, 30), (81, 160)], True),
        ([(1, 90), (161, 170)], True),
    ],
)
def test_a_warm_up_does_not_count_towards_the_limit(stretches, is_at_the_limit):
    epochs = [epoch for first, last in stretches for epoch in range(first, last + 1)]
    assert reached_the_limit(epochs, 80) == is_at_the_limit


def test_scaled_copies_of_the_images_have_the_same_samples_and_another_label_does_not(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(24, 16, 16, 3), dtype=np.uint8)

    def copy(name, size, suffix, first_label="a"):
        (tmp_path / name).mkdir()
        rows = ["image,label,red"]
        for number, image in enumerate(pixels):
            Image.fromarray(image).resize((size, size)).save(tmp_path / name / f"{number}.{suffix}")
            rows.append(f"{number}.{suffix},{'ab'[number % 2] if number else first_label},{number % 3 > 0}")
        (tmp_path / name / "table.csv").write_text("\n".join(rows))
        return cbmcore.load("table", tmp_path / name / "table.csv")

    ours, theirs, relabelled = copy("ours", 16, "png"), copy("theirs", 32, "jpg"), copy("other", 16, "png", "b")
    assert ours.fingerprint != theirs.fingerprint
    assert ours.samples_key == theirs.samples_key != relabelled.samples_key


def test_every_built_in_model_is_entered_and_both_its_rates_are_searched():
    entered = {entrant.keys.get("model.name", name) for name, entrant in ENTRANTS.items()}
    assert entered == {name for name, model in MODELS.entries.items() if is_builtin(model)}
    for arm in pick(find_study("benchmark").study, "quick").arms:
        assert {"train.lr", "train.head_lr"} <= arm.search.keys() or arm.config["train.head_lr"] is None


CORRECTABLE = [name for name, e in ENTRANTS.items() if e.kind in (ModelKind.BOTTLENECK, ModelKind.SIDE_CHANNEL)]


@pytest.mark.parametrize("name", [name for name in CORRECTABLE if name != "ecbm"])  # A correction shuts its channel.
def test_only_a_true_bottleneck_ignores_its_input_once_every_concept_is_corrected(name, table):
    keys = pick(dict(ENTRANTS[name].keys), "smoke")
    if name == "evidence shut":  # To allow for a wrong answer, it would fall back on what it saw of that concept.
        keys["model.expert_error"] = 0
    run = cbmcore.train(model_config(keys.get("model.name", name), table) | keys | {"train.epochs": 2}, table)
    state = run.observe("val").state
    values = torch.ones(len(state), run.model.columns.width)
    with torch.no_grad():
        answers = run.model.predict(state, Correction(values, values.bool())).log_softmax(1)
    assert bool(answers.std(0).max() < 1e-3) == (ENTRANTS[name].kind == ModelKind.BOTTLENECK)


def test_a_task_that_cannot_be_downloaded_is_left_out_if_it_is_not_there():
    options = Options(arms=("cbm on birds200", "cbm on cebab"), dry_run=True, pinned={"backbone.name": "resnet18"})
    plan = Plan(find_study("benchmark"), "quick", options, "")
    assert [arm.name for arm in plan.arms] == ["cbm on cebab"]
    assert "birds200/with_people.yaml" in plan.left_out["cbm on birds200"]


def test_a_key_that_an_entrant_fixes_is_not_searched():
    def searched(config):
        return Plan(StudyFile("entry", benchmark_of("cbm", config)), "smoke", Options(), "").points[0].space.keys()

    assert searched({}) - searched({"model.concept_weight": 1}) == {"model.concept_weight"}


def test_the_manuals_leaderboard_is_that_of_the_shipped_results():
    entries = read_shipped(SHIPPED)
    text = (ROOT / "docs/leaderboard.md").read_text("utf-8")
    assert text == page(entries)
    assert next(line for line in text.splitlines() if line.startswith("|")).count(" | ") + 1 <= 6
    assert SHIPPED.stat().st_size < 3e6
    assert {(e.task, e.model) for e in entries.entrants} == set(product(TASKS["quick"], ENTRANTS))
    for entrant in entries.entrants:
        assert entrant.scores.keys() == expected_axes(entrant) if entrant.setting else entrant.absent
        assert all(len(score.by_seed) == 4 for score in entrant.scores.values())
        assert entrant.setting is None or (entrant.setting.protocol, entrant.setting.search_budget) == (PROTOCOL, 8)


def test_weighed_answers_harm_no_shipped_model_by_more_than_one_sample_in_three_hundred():
    for entrant in read_shipped(SHIPPED).entrants:
        if entrant.scores:
            assert entrant.scores["after_4"].mean > entrant.scores["before"].mean - 1 / 300, entrant.model


def test_the_readmes_headline_is_that_of_the_shipped_results():
    readme = (ROOT / "README.md").read_text("utf-8")
    found = {board.task: board for board in boards(read_shipped(SHIPPED), None)[0]}
    tasks = re.search(r"^\| Model \| (.*) \|$", readme, re.MULTILINE)[1].split(" | ")
    rows = re.findall(r"^\| `(.*)`:.*? \| (.*) \|$", readme, re.MULTILINE)
    assert rows
    for model, cells in rows:
        entrants = [next(e for e in found[task].entrants if e.model == model) for task in tasks]
        assert cells.split(" | ") == [entrant.cell("after_4").plain for entrant in entrants]
    assert "No model is significantly ahead of the control" in readme
    assert not any(lead.bold and lead.mean > 0 for board in found.values() for lead in board.leads("after_4").values())


def test_the_shipped_results_are_on_the_samples_that_the_benchmark_reads(real_data):
    shipped = {e.setting.samples for e in read_shipped(SHIPPED).entrants if e.setting and e.task == "cebab"}
    assert shipped == {cbmcore.load("cebab", real_data / "cebab").samples_key}


def test_a_model_that_does_not_suit_the_data_is_left_out_only_where_the_arm_allows_it(tmp_path):
    table = tmp_path / "t.csv"
    blobs().assign(**{"concept:size": np.linspace(0.5, 9, 600)}).to_csv(table, index=False)

    def plan(if_suited):
        arms = [Arm(name, {"model.name": name}, if_suited=if_suited) for name in ("cem", "cbm")]
        return Plan(StudyFile("test", Study("?", arms, {"data.name": "table"})), "smoke", Options(data=table), "")

    assert [arm.name for arm in plan(True).arms] == ["cbm"]
    assert "continuous: size" in plan(True).left_out["cem"]
    with pytest.raises(cbmcore.UserError, match="binary and categorical concepts only"):
        plan(False)
