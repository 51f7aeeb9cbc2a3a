"""Plans, run ids and the schedule, with real training and no Ray."""

import json
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise

import pandas as pd
import pytest
import yaml

import analysis
from analysis.stats.comparison import comparisons
from cbmcore import UserError
from cbmcore.store.writer import Store
from sweeps import Arm, Choice, LogUniform, Study
from sweeps.engine.planning.capacity import Capacity
from sweeps.engine.planning.job import Request
from sweeps.engine.planning.options import Options, as_value, assignments
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile
from sweeps.engine.ray import preflight
from sweeps.engine.scheduling.schedule import Schedule

from support import ROOT, cli, invoke, photo_table, sweep_here

BASE = {"data.name": "table", "train.epochs": 9, "train.lr": 0.02, "eval.policies": "prefix", "eval.metrics": ""}
GRID = Study("?", [Arm("cbm", {"model.name": "cbm"}, grid={"model.concept_weight": [0.5, 1]})], BASE, seeds=2)
SEARCH = Study(
    "?",
    [
        Arm(
            "nested",
            {"model.name": "matryoshka"},
            search={"train.lr": LogUniform(1e-4, 0.1), "model.nesting": Choice("2-4-8", "4-8")},
        )
    ],
    BASE,
    seeds=2,
    samples=6,
)


def test_set_pins_and_grid_adds_wherever_a_key_applies(table):
    study = Study("?", [Arm(name, {"model.name": name}, own_search=True) for name in ("cbm", "minimal")], BASE)
    options = Options(data=table, pinned={"model.concept_weight": "2"}, grid={"model.ib_weight": ["1", "3"]})
    points = Plan(StudyFile("test", study), "quick", options, "").points
    found = [(p.arm.name, p.values["model.concept_weight"], p.place, list(p.space)) for p in points]
    assert found == [
        ("cbm", "2", {}, []),
        *(("minimal", "2", {"model.ib_weight": g}, ["model.prototype_scale"]) for g in "13"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pinned": {"model.concept_wieght": "1"}}, "Did you mean 'model.concept_weight'"),
        ({"pinned": {"model.ib_weight": "1"}}, "No arm of this study has the key model.ib_weight"),
        ({"pinned": {"train.epochs": "many"}}, "train.epochs=many: .*integer"),
        ({"pinned": {"model.name": "matrioshka"}}, "Did you mean 'matryoshka'"),
        ({"grid": {"model.nesting": ["4-8", "4-16"]}}, "must rise to the number of concepts, 8. Try 4-8"),
        ({"pinned": {"model.level_weights": "1-2-3"}}, "2 weights such as 1-1"),
        ({"pinned": {"model.name": "cem", "train.mode": "sequential"}}, "cem has no train.mode=sequential"),
        ({"pinned": {"eval.metrics": "oys"}}, "Did you mean 'ois'"),
        ({"objective": ("urr_unrelated",)}, "no such nuisance"),
        ({"data": ROOT / "nowhere"}, "does not exist"),
    ],
)
def test_mistakes_are_named_at_planning_time(options, message, table):
    with pytest.raises(UserError, match=message):
        Plan(StudyFile("test", SEARCH), "quick", Options(**{"data": table} | options), "")


def test_a_mistake_is_a_short_message_and_status_2(tmp_path):
    output = cli("run", "demo", "--set", "train.epocs=3", expect=2, cwd=tmp_path)
    assert output.splitlines()[1:] == ["Error: Unknown key 'train.epocs'. Did you mean 'train.epochs'?"]
    assert "Did you mean 'demo'" in cli("run", "dmeo", expect=2)
    assert "No sweep has run" in cli("status", tmp_path, expect=2)
    assert not list(tmp_path.iterdir())


def test_only_new_runs_are_trained_wherever_the_data_lies(table, tmp_path):
    assert len(sweep_here(GRID, tmp_path, data=table).trained) == 4
    moved = shutil.copy(table, tmp_path / "moved.csv")
    assert sweep_here(GRID, tmp_path, data=moved, pinned={"train.batch_size": "128"}).trained == []
    assert (
        len(sweep_here(GRID, tmp_path, data=table, seeds=3, grid={"model.concept_weight": ["1.0", "2"]}).trained) == 4
    )
    (found,) = comparisons(analysis.load(tmp_path, all_runs=True))
    assert {v.label: len(v.run_ids) for v in found.variants} == {
        "cbm (concept_weight=0.5) [left the study]": 2,
        "cbm (concept_weight=1)": 3,
        "cbm (concept_weight=2)": 3,
    }
    runs = pd.read_parquet(tmp_path / "runs")
    assert {"model.ib_weight", "data_fingerprint", "versions", "hardware", "seconds"} <= set(runs)
    assert pd.read_parquet(tmp_path / "metrics").run_id.nunique() == len(runs) == 8


def test_a_search_prunes_confirms_on_fresh_seeds_and_grows(table, tmp_path):
    first = sweep_here(SEARCH, tmp_path, data=table)
    results = analysis.load(tmp_path)
    trials, confirmed = (results.runs[results.runs.role == role] for role in ("search", "replicate"))
    assert (len(trials), sorted(confirmed.seed)) == (6, [0, 1])
    assert trials.seed.min() > 1
    assert set(trials.epochs[trials.status == "pruned"]) == {3}
    assert set(confirmed.config_id) == {trials.config_id[trials.objective.idxmax()]}
    assert set(results.metrics.split[results.metrics.run_id.isin(trials.run_id)]) == {"val"}
    assert {file.stem for file in tmp_path.glob("weights/*")} == set(confirmed.run_id)

    # The score counts only the levels that both nesting sets have.
    figures = results.metrics.query("split == 'val' and metric in ('accuracy', 'corrected_accuracy') and level > 2")
    done = results.runs.query("status == 'done'").set_index("run_id").objective
    assert figures.groupby("run_id", observed=True).value.mean().to_dict() == pytest.approx(done.to_dict())

    assert sweep_here(SEARCH, tmp_path, data=table).trained == []
    more = sweep_here(SEARCH, tmp_path, data=table, samples=14)
    assert not set(more.trained) & set(first.trained)
    assert len(more.trained) in (8, 10)
    runs = analysis.load(tmp_path).runs.sort_values("trial")  # Of equal trials, the earliest wins.
    ((variant,),) = (c.variants for c in comparisons(analysis.load(tmp_path)))
    assert variant.row["config_id"] == runs.config_id[runs.objective.where(runs.role == "search").idxmax()]


@pytest.mark.parametrize(("objective", "most"), [(("accuracy",), 2), (("accuracy", "ois"), 6 * 2)])
def test_the_disk_check_counts_every_winner_that_a_search_could_have(objective, most, table, tmp_path):
    plan = Plan(StudyFile("test", SEARCH), "smoke", Options(data=table, objective=objective), str(tmp_path))
    assert Schedule(plan, Store(tmp_path)).most_pending_runs() == (6, most)


def test_two_objectives_confirm_the_pareto_front(table, tmp_path):
    sweep_here(SEARCH, tmp_path, data=table, samples=4, seeds=1, objective=("accuracy", "ois"))
    results = analysis.load(tmp_path)
    trials = results.runs.query("role == 'search'")
    unbeaten = {
        t.config_id
        for t in trials.itertuples()
        if trials.query("objective >= @t.objective and objective_2 < @t.objective_2").empty
    }
    assert set(results.runs.query("role == 'replicate'").config_id) == unbeaten
    assert "test/pareto" in analysis.figures(results)


def test_a_runs_command_repeats_it(table, tmp_path):
    sweep_here("custom", tmp_path / "first", data=table, arms=("minimal",), samples=2, first_seed=4)
    row = analysis.load(tmp_path / "first").runs.query("role == 'replicate'").iloc[0]
    words = shlex.split(row.command)
    pinned = assignments([value for flag, value in pairwise(words) if flag == "--set"], "")
    assert words[:13] == [
        "cbmsweep",
        "run",
        "custom",
        "--preset",
        "smoke",
        "--arm",
        "minimal",
        "--data",
        str(table),
        "--first-seed",
        "4",
        "--seeds",
        "1",
    ]
    again = sweep_here(
        "custom",
        tmp_path / "again",
        data=table,
        arms=("minimal",),
        first_seed=4,
        pinned={k: as_value(v) for k, v in pinned.items()},
    )
    assert (again.trained, again.outcomes[0].run.objectives[0]) == ([row.run_id], row.objective)


def test_evaluation_is_added_without_retraining(table, tmp_path):
    sweep_here(GRID, tmp_path, data=table, seeds=1)
    before = analysis.load(tmp_path)
    command = ["evaluate", str(tmp_path), "--metric", "cka", "--policy", "oracle"]
    assert "2 run(s) evaluated" in invoke(*command)
    assert "0 run(s) evaluated" in invoke(*command)
    sweep_here(GRID, tmp_path, data=table, seeds=1, pinned={"eval.metrics": "calibration"})
    after = analysis.load(tmp_path)
    assert after.runs.finished.equals(before.runs.finished)
    assert {"cka", "concept_brier", "correction_auc@oracle"} <= set(after.metrics.metric) - set(before.metrics.metric)
    assert len(after.metrics.merge(before.metrics)) == len(before.metrics)
    assert not after.metrics.duplicated(["run_id", "split", "metric", "level"]).any()


def test_half_written_files_are_ignored_or_redone(table, tmp_path):
    cut, uncommitted, *_ = sweep_here(GRID, tmp_path, data=table).trained
    file = tmp_path / f"metrics/{cut}.parquet"
    file.write_bytes(file.read_bytes()[:200])
    (tmp_path / f"runs/{uncommitted}.parquet").rename(tmp_path / f"runs/.{uncommitted}.parquet.tmp")
    Store(tmp_path).write(f"checkpoints/{uncommitted}.safetensors", b"half a checkpoint")
    results = analysis.load(tmp_path)
    assert (len(results.runs), results.metrics.run_id.nunique(), len(results.problems)) == (2, 2, 1)
    assert sweep_here(GRID, tmp_path, data=table).trained == [cut, uncommitted]
    assert (len(pd.read_parquet(tmp_path / "runs")), analysis.load(tmp_path).problems) == (4, [])


def test_concurrency_follows_the_cluster_and_its_autoscaler(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Capacity.of_autoscaler() is None
    shutil.copy(ROOT / "cluster.yaml", tmp_path / "ray_bootstrap_config.yaml")
    cluster = Capacity.of_autoscaler()
    requests = [
        cluster.request("resnet18", frozen, Options(workers=workers))
        for frozen, workers in [(True, 0), (False, 0), (False, 3)]
    ]
    assert requests == [Request(0, 1, 0.25), Request(0, 1, 1), Request(3, 1, 1)]
    assert list(map(cluster.concurrency, requests)) == [32, 8, 2]
    with pytest.raises(UserError, match=r"needs 9 worker\(s\) x \(1 CPU \+ 1 GPU\), but at most 8"):
        cluster.concurrency(Request(9, 1, 1))


def test_a_grid_past_the_limit_is_refused_before_it_is_built(table):
    axes = {key: [i / 2000 for i in range(1, 1001)] for key in ("train.lr", "model.dropout", "train.weight_decay")}
    with pytest.raises(UserError, match="points, and the limit is 100,000"):
        Plan(StudyFile("test", GRID), "quick", Options(data=table, grid=axes), "")


def test_too_little_disk_is_refused_with_the_arithmetic(table, tmp_path):
    plan = Plan(StudyFile("test", GRID), "quick", Options(data=table), "")
    runs = [(setup.config, setup.dataset) for setup in plan.setups()]
    with pytest.raises(UserError, match=r"x 4 \+ 2 x 24\) bytes x 176 parameters, needs .* MB free"):
        preflight.check_disk(Store(tmp_path), runs, 10**13, 2)


def test_cluster_yaml_passes_rays_schema_and_opens_no_port():
    check = (
        "import sys, yaml; from ray.autoscaler._private.util import validate_config as v; "
        "v(yaml.safe_load(open(sys.argv[1])))"
    )
    subprocess.run([sys.executable, "-c", check, ROOT / "cluster.yaml"], check=True)
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in config["available_node_types"].values())
    assert "0.0.0.0" not in json.dumps(config)


def test_one_run_id_has_one_precision_on_any_hardware(tmp_path):
    def job(frozen, on_gpus):
        keys = {"data.name": "table", "model.name": "cbm", "backbone.name": "resnet18", "backbone.frozen": frozen}
        plan = Plan(StudyFile("test", Study("?", [Arm("a")], keys)), "quick", Options(data=photos), "", on_gpus)
        return plan.jobs.make(plan.points[0], {}, 0)

    photos = photo_table(tmp_path)
    assert job(True, on_gpus=True).run_id == job(True, on_gpus=False).run_id
    assert job(False, on_gpus=True).run_id != job(False, on_gpus=False).run_id
    assert job(False, on_gpus=True).values["train.precision"] == "bf16"


def test_ray_up_sends_and_hashes_what_an_install_needs_and_no_venv():
    mounts = yaml.safe_load((ROOT / "cluster.yaml").read_text())["file_mounts"]
    assert {"analysis", "cbmcore", "sweeps", "pyproject.toml", "constraints.txt", "README.md"} <= {*mounts.values()}
    assert all(
        (ROOT / source).exists() and not (ROOT / ".venv").is_relative_to(ROOT / source) for source in mounts.values()
    )
