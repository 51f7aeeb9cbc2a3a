"""Each conclusion that the report draws, on results where it is true and on results where it is false."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import analysis
from analysis.artefacts import chapters, named
from analysis.render.artefact import Table
from analysis.stats.papers import protocol_note
from analysis.stats.recipes import RECIPES, data_departures, training_departures
from analysis.stats.variants import Variant
from sweeps import Arm, Choice
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import find_study
from sweeps.protocols import AS_PUBLISHED

from support import blobs, swept


def tables_of(results):
    (section,) = named(results).values()
    return {a.key: a for chapter in chapters(section).values() for a in chapter if isinstance(a, Table)}


def with_values(results, metric, by_arm):
    """The same results, with one metric's values set by arm."""
    metrics = results.metrics.copy()
    values = metrics.run_id.astype(str).map(dict(zip(results.runs.run_id, results.runs.arm, strict=True))).map(by_arm)
    metrics.loc[(metrics.metric == metric) & values.notna(), "value"] = values
    return replace(results, metrics=metrics)


@pytest.mark.parametrize(("rate", "is_worse"), [(1e-6, True), (0.0301, False)])
def test_a_bold_cell_and_a_bold_ablation(rate, is_worse, tmp_path):
    tables = tables_of(swept(tmp_path, blobs(), [Arm("a", grid={"train.lr": [0.03, rate]})]))
    best = tables["matryoshka_table_1"].cells
    assert [row.Model for _, row in best.iterrows() if row["Accuracy (%)"].bold] == ["a (lr=0.03)"] * is_worse
    assert tables["ablations"].cells.Accuracy.item().bold == is_worse
    for cell, interval in zip(best["Accuracy (%)"], best["95% interval"], strict=True):
        low, high = interval.low, interval.high
        assert low < cell.mean < high
        assert high - low > 5


def hidden_bit(label_needs_it, rows=1500):
    """Two concepts, and a nuisance that the inputs show. The label may need it."""
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=(rows, 3))
    frame = pd.DataFrame({"c0": bits[:, 0], "c1": bits[:, 1], "nuisance:n": bits[:, 2]})
    frame["label"] = bits[:, 0] + 2 * bits[:, 2 if label_needs_it else 1]
    return frame.assign(**{f"feature:{j}": bits[:, j] + rng.normal(0, 0.1, rows) for j in range(3)})


@pytest.fixture(scope="module")
def leaking(tmp_path_factory):
    arms = [Arm("cbm", {"model.concept_weight": 0.01}), Arm("sequential", {"train.mode": "sequential"})]
    keys = {"eval.metrics": "urr,cka", "train.weight_decay": 0.1} | AS_PUBLISHED
    return swept(tmp_path_factory.mktemp("leaking"), hidden_bit(True), arms, **keys)


def test_only_a_leaking_model_is_above_the_true_concepts_and_no_caption_calls_that_proof(leaking):
    table = tables_of(leaking)["minimal_table_6"]
    cells = table.cells.set_index("Model")
    assert cells.loc["cbm", "Gain over that"].bold
    assert cells.loc["cbm", "Gain over that"].mean > 30
    assert not cells.loc["sequential", "Gain over that"].bold
    interval = cells.loc["cbm", "Its 95% interval"]
    assert interval.low < 50 < interval.high
    assert "leakage" not in table.caption


def test_an_honest_model_is_not_above_the_true_concepts_where_their_patterns_do_not_repeat(tmp_path):
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=(1200, 20))
    frame = (
        pd.DataFrame(bits).add_prefix("c").assign(label=bits.sum(1) > 10, **{"nuisance:n": rng.integers(2, size=1200)})
    )
    frame = frame.join(pd.DataFrame(bits).add_prefix("feature:"))
    keys = {"eval.metrics": "urr", "train.mode": "independent", "train.epochs": 40}
    results = swept(tmp_path, frame, [Arm("a")], 2, **keys)
    cells = tables_of(results)["minimal_table_6"].cells.iloc[0]
    lookup = results.interventions.query("policy == 'ceiling' and k == 20").accuracy.mean()
    assert cells["Accuracy (%)"].mean > 100 * lookup + 15
    assert cells["True concepts alone"].mean > 97
    assert cells["Gain over that"].mean < 1


def test_the_lowest_urr_is_bold_unless_it_is_negative(leaking):
    def bold(results):
        return [cell.bold for cell in tables_of(results)["minimal_table_3"].cells["URR (%)"]]

    assert bold(with_values(leaking, "urr_task", {"sequential": 0.001})) == [False, True]
    assert bold(with_values(leaking, "urr_task", {"sequential": -0.2})) == [False, False]


def test_there_is_nothing_to_measure_only_if_the_concepts_determine_the_nuisance(leaking, tmp_path):
    table = tables_of(leaking)["minimal_table_3"]
    assert "nothing to measure" not in table.caption
    assert [cell.mean for cell in table.cells.Cap] == pytest.approx([100, 100], abs=2)
    frame = hidden_bit(False)
    frame["nuisance:n"] = frame.c0 ^ frame.c1
    table = tables_of(swept(tmp_path, frame, [Arm("a")], 1, **{"eval.metrics": "urr"}))["minimal_table_3"]
    assert "nothing to measure" in table.caption
    assert table.cells.Cap.item().mean < 0.5


def test_one_models_configs_are_no_independent_points_in_table_7(tmp_path):
    models = ["vanilla", "cbm", "cem", "matryoshka", "hard", "minimal"]
    gammas = [Arm(f"m{i}", {"model.name": "minimal", "model.ib_weight": i}) for i in range(1, 6)]
    arms = [*(Arm(name, {"model.name": name}) for name in models[:5]), *gammas]
    keys = {"train.epochs": 1, "eval.metrics": "urr,cka", "eval.policies": ""}
    results = swept(tmp_path, hidden_bit(True, 120), arms, 1, **keys)
    results = with_values(results, "cka", {arm.name: i for i, arm in enumerate(arms)})

    def row(urr):
        changed = with_values(results, "urr_task", {arm.name: value for arm, value in zip(arms, urr, strict=True)})
        return tables_of(changed)["minimal_table_7"].cells.iloc[0]

    among_models, among_gammas = row(range(10, 0, -1)), row([8, 10, 6, 9, 7, 5, 4, 3, 2, 1])
    assert (among_models["Models"], among_models["p"]) == (6, pytest.approx(2 / 720, rel=0.05))
    assert among_gammas["Spearman ρ"] < -0.85
    assert among_gammas["p"] > 0.2


@pytest.mark.parametrize(("first_is_enough", "fewest"), [(True, 1), (False, 3)])
def test_the_fewest_concepts(first_is_enough, fewest, tmp_path):
    frame = hidden_bit(False).rename(columns={"nuisance:n": "c2"})
    frame["label"] = frame.c0 if first_is_enough else frame.c0 + 2 * frame.c1 + 4 * frame.c2
    keys = {"model.name": "matryoshka", "model.nesting": "1-3", "train.mode": "independent", "data.giveaways": "keep"}
    assert tables_of(swept(tmp_path, frame, [Arm("a")], 1, **keys))["best"].cells["Fewest concepts"].item() == fewest


def test_the_cost_on_a_runs_own_levels_and_a_shared_heads_trained_levels(tmp_path):
    keys = {"model.name": "matryoshka", "model.nesting": "3-8", "model.shared_head": True} | AS_PUBLISHED
    results = swept(tmp_path, blobs(), [Arm("a")], 1, **keys)
    scores = results.read("sample_scores").set_index(["metric", "level"]).scores
    fixed_by_3 = scores["corrected_accuracy", 3][scores["accuracy", 8] == 0].mean()
    assert tables_of(results)["expected_cost"].cells["Cost on those"][0] == round(8 - 5 * float(fixed_by_3), 1)
    faint, line, dots, _ = analysis.figures(results)["test/corrections"].axes[1].lines
    assert (len(faint.get_xdata()), list(line.get_xdata()), list(dots.get_xdata())) == (9, [0, 1, 2, 3, 8], [3, 8])


def test_each_seed_draws_its_own_data_the_same_for_all_models_and_has_its_own_search(tmp_path):
    frame = blobs().rename(columns={"b::c7": "c::c7"})
    arms = [Arm("flat", search={"train.lr": Choice(0.01, 0.03)}), Arm("nested", {"model.name": "matryoshka"})]
    keys = {"data.resample": True, "data.keep_groups": 2, "eval.metrics": "stopping_rule,ordering"}
    results = swept(tmp_path, frame, arms, 4, **keys)
    runs = results.runs
    replicates = runs[runs.role == "replicate"]
    assert replicates.groupby("seed").data_fingerprint.nunique().tolist() == [1] * 4
    assert replicates.data_fingerprint.nunique() == 4
    assert replicates.concepts.nunique() > 1
    tested = results.predictions.query("split == 'test'").groupby("run_id", observed=True)["sample"].agg(frozenset)
    assert tested.nunique() == 4
    for _, own in runs[runs.arm == "flat"].groupby("search_id"):
        assert (own.data_fingerprint.nunique(), (own.role == "replicate").sum()) == (1, 1)

    table = tables_of(results)["matryoshka_table_1"].cells.set_index("Model")
    top = results.metrics.merge(replicates).query("metric == 'accuracy' and split == 'test' and level == concepts")
    assert {arm: cell.mean for arm, cell in table["Accuracy (%)"].items()} == pytest.approx(
        (100 * top.groupby("arm").value.mean()).to_dict()
    )
    assert [len(cell.values) for cell in table["Accuracy (%)"]] == [4, 4]
    for figure in analysis.figures(results).values():
        figure.draw_without_rendering()


def planned_variants(study):
    """The configs of a study's `paper` preset, as the report would see them on the whole dataset."""
    for setup in Plan(find_study(study), "paper", Options(dry_run=True, pinned={}), "").setups():
        row = {key: value for key, value in setup.config.dotted().items() if value is not None}
        yield Variant(row["model.name"], row | {"data_notes": "[]"}, ())


@pytest.mark.parametrize(
    "study",
    [
        "matryoshka_cub",
        "matryoshka_lad",
        "minimal_cub",
        "minimal_mpi3d",
        "minimal_shapes3d",
        "minimal_cifar10",
        "minimal_awa2",
    ],
)
def test_a_paper_preset_has_no_departure_that_a_config_could_remove(study):
    paper, dataset = study.split("_")
    recipe = RECIPES[paper, dataset]
    for variant in planned_variants(study):
        variant.row.update(classes=recipe.classes, concepts=recipe.concepts)
        assert [*data_departures(recipe, variant), *training_departures(paper, recipe, variant)] == []


def test_the_note_beside_published_values_lists_each_rows_departures(leaking):
    comparison = named(leaking)["test"].main
    comparison.dataset = "cub"
    comparison.variants = [
        v for v in planned_variants("minimal_cub") if v.model in ("cbm", "cem") and v.row["data.draw"] == 0
    ]
    for variant in comparison.variants:
        variant.row.update(classes=200, concepts=48)
    note = protocol_note("minimal", comparison)
    assert "no reproduction" not in note
    assert "For cem we used the baseline as its own authors define it" in note
    comparison.variants[0] = Variant("cbm", comparison.variants[0].row | {"train.lr": 0.1, "data.votes": "class"}, ())
    note = protocol_note("minimal", comparison)
    assert "no reproduction" in note
    assert "For cbm we used votes=class, not koh; lr=0.1, not 0.02." in note
