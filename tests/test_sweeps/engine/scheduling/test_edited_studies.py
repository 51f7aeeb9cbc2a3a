"""Researchers edit a study and run it again. Every reader of the store must then show the study as it now stands."""

import re
import shutil
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import analysis
import cbmcore
from analysis.report import command as report
from cbmcore.evaluation import catalogue
from cbmcore.evaluation.part import Measurement
from cbmcore.models.cbm import Cbm
from cbmcore.store.folder import Folder
from cbmcore.store.reading import record_of
from sweeps.cli.summary import summarise
from sweeps.engine.execution.worker import needs_training
from sweeps.engine.scheduling.schedule import State

from edited_project import SEARCHED, STUDY
from support import Interrupted, blobs, interrupt_after, invoke, photo_table, sweep_here


def test_two_versions_of_a_metric_are_never_mixed(project):
    project.run()
    project.edit('"mine": 0.1', '"mine": 0.9')
    again = project.run(arms=("a",), seeds=1)
    assert (len(again.trained), len(again.evaluated)) == (0, 1)
    own = project.table_of("own_metrics")
    assert own.loc["a", ["mine", "mine n"]].tolist() == [0.9, 1]
    assert pd.isna(own.loc["b", "mine"])
    assert project.table_of("matryoshka_table_1")["Accuracy (%) n"].tolist() == [3, 3]
    assert "values of mine are out of date for 5 runs of a, b" in " ".join(project.results().notices)
    assert project.recipe().query("metric == 'mine'").value.tolist() == [0.9]

    assert project.run().trained == []
    assert project.table_of("own_metrics")[["mine", "mine n"]].to_numpy().tolist() == [[pytest.approx(0.9), 3]] * 2


def test_a_corrected_built_in_metric_is_recomputed_from_the_weights(project, monkeypatch):
    project.edit('"eval.metrics": "mine"', '"eval.metrics": "cka"')
    project.run()
    corrected = replace(catalogue.BUILT_IN["cka"], compute=lambda seen, _: [Measurement("cka", 8, 0.25)], version=2)
    monkeypatch.setitem(catalogue.BUILT_IN, "cka", corrected)
    again = project.run(seeds=4)
    assert (len(again.trained), len(again.evaluated)) == (2, 6)
    assert project.table_of("alignment")[["CKA", "CKA n"]].to_numpy().tolist() == [[0.25, 4]] * 2


def test_force_recomputes_what_seems_up_to_date(project, monkeypatch):
    project.edit('"eval.metrics": "mine"', '"eval.metrics": "cka"')
    project.run(seeds=1)
    changed = replace(catalogue.BUILT_IN["cka"], compute=lambda seen, _: [Measurement("cka", 8, 0.25)])
    monkeypatch.setitem(catalogue.BUILT_IN, "cka", changed)
    assert "0 run(s) evaluated" in project.command("evaluate", project.out, "--metric", "cka")
    before = project.results().metrics.query("metric != 'cka'")
    assert "2 run(s) evaluated" in project.command("evaluate", project.out, "--force")
    after = project.results().metrics
    assert after.value[after.metric == "cka"].tolist() == [0.25, 0.25]
    assert len(after.merge(before)) == len(before) == len(after) - 2


def test_an_outdated_training_is_marked_kept_apart_and_redone_only_when_asked(project, monkeypatch):
    project.run(seeds=2)
    monkeypatch.setattr(Cbm, "training_version", 2)
    assert len(project.run().trained) == 2
    counts = project.table_of("matryoshka_table_1")["Accuracy (%) n"].to_dict()
    assert counts == {"a": 1, "a [outdated training]": 2, "b": 1, "b [outdated training]": 2}
    (notice,) = project.results().notices
    assert "has since been corrected trained 4 runs of a, b" in notice
    assert notice.endswith(f"--data {project.table} --preset smoke --out {project.out} --redo-outdated")
    assert project.recipe().seed.unique().tolist() == [2]
    assert len(project.run(redo_outdated=True).trained) == 4
    assert project.table_of("matryoshka_table_1")["Accuracy (%) n"].to_dict() == {"a": 3, "b": 3}


def test_a_copy_of_the_study_shares_its_runs(project):
    project.run(seeds=2)
    copy = shutil.copy(project.file, project.file.with_name("copied_study.py"))
    assert len(sweep_here(copy, project.out, data=project.table).trained) == 2
    assert project.table_of("matryoshka_table_1", "copied_study")["Accuracy (%) n"].tolist() == [3, 3]
    assert project.table_of("matryoshka_table_1")["Accuracy (%) n"].tolist() == [2, 2]


def test_the_report_export_and_clean_follow_a_changed_rate(project, capsys):
    project.edit(', Arm("b", {"model.dropout": 0.1})', "")
    good = project.run().trained
    project.edit('Arm("a")', 'Arm("a", {"train.lr": 1e-6})')
    poor = project.run().trained
    assert project.table_of("best")["Accuracy (%) runs"].item().split() == poor
    assert project.exported_run() == poor[0]
    assert set(project.recipe().run_id) == set(poor)

    assert report.main([str(project.out)]) == 0
    assert "aren't shown: 3 in" in capsys.readouterr().out
    assert good[0] not in (project.out / "report/index.html").read_text()
    assert report.main([str(project.out), "--all-runs"]) == 0
    assert good[0] in (project.out / "report/index.html").read_text()
    assert project.results(all_runs=True).runs.standing.value_counts().to_dict() == {"current": 3, "left": 3}

    files = [file for run_id in good for file in project.out.glob(f"*/{run_id}.*")]
    listing = invoke("clean", project.out)
    assert all(run_id in listing for run_id in good)
    assert poor[0] not in listing
    assert f"3 run(s), {sum(file.stat().st_size for file in files) / 1e6:.2f} MB" in listing
    others = set(project.out.glob("*/*")) - set(files)
    assert "Deleted 3 run(s)" in invoke("clean", project.out, "--delete")
    assert set(project.out.glob("*/*")) == others
    assert project.results().notices == []


def test_an_arm_whose_code_has_changed_is_left_out_with_a_notice(project):
    project.edit('"train.epochs": 3', '"train.epochs": 3, "model.extra_loss": "penalty"')
    project.run()
    project.edit("0.0 * state", "0.5 * state")
    current = project.run(arms=("a",)).trained
    for another_study_runs in (False, True):
        if another_study_runs:
            sweep_here("custom", project.out, data=project.table, arms=("cbm",))
        table = project.table_of("matryoshka_table_1")
        assert table.loc["a", "Accuracy (%) runs"].split() == current
        assert pd.isna(table.loc["b", "Accuracy (%)"])
        assert "the study as it now stands lacks 3 runs of b" in " ".join(project.results().notices)
        assert "edited_study: stopped" in invoke("status", project.out)


def test_arm_and_seeds_narrow_what_is_run_and_erase_nothing(project):
    assert len(project.run(arms=("b",), seeds=4, pinned={"train.lr": 0.02}).trained) == 4
    assert project.results().notices == ["edited_study: not run yet: a."]
    assert len(project.run(arms=("a",), seeds=1).trained) == 1
    assert project.run(arms=("b",), seeds=1, pinned={"train.lr": 0.02}).trained == []
    assert project.table_of("matryoshka_table_1")["Accuracy (%) n"].to_dict() == {"a": 1, "b": 4}
    assert project.results().notices == []
    assert "5 done, 0 failed, 0 running, 0 waiting" in invoke("status", project.out)


def test_a_leaking_column_that_was_removed_is_gone_from_export_and_evaluate(project):
    honest = project.run().trained
    frame = pd.read_csv(project.table)
    frame.assign(**{"feature:leak": frame.label.str[-1].astype(int) * 5 + frame["feature:0"] / 10}).to_csv(
        project.table, index=False
    )
    assert len(project.run().trained) == 6
    frame.to_csv(project.table, index=False)
    assert project.run().trained == []
    assert project.exported_run() in honest
    assert "6 run(s) evaluated" in project.command("evaluate", project.out, "--metric", "cka")
    assert set(project.results().metrics.query("metric == 'cka'").run_id) == set(honest)


def test_the_terminal_and_the_report_name_the_same_winner_under_each_objective(project, capsys):
    project.edit('Arm("a"), Arm("b", {"model.dropout": 0.1})', SEARCHED)
    winners = []
    for objective in ("score", "concept_ece", "score"):
        schedule = project.run(objective=(objective,), samples=4, seeds=1)
        capsys.readouterr()
        summarise(schedule, "o")
        best = project.table_of("best")
        assert best["Searched keys"].item() in capsys.readouterr().out
        runs = project.results().runs.query("role == 'replicate'")
        shown = best["Selection score (%)"] / 100 if objective == "score" else best["Selection score"]
        assert shown.item() == pytest.approx(runs.objective.item())
        (recorded,) = record_of(Folder(project.out), "edited_study").arms["a"].winners.popitem()[1]
        assert f"lr={recorded['train.lr']:g}" in best["Searched keys"].item()
        winners.append(best["Searched keys"].item())
    assert winners[0] == winners[2] != winners[1]
    assert schedule.trained == []


def test_another_objective_changes_what_a_finished_grid_is_selected_by(project):
    project.edit('Arm("a"), Arm("b", {"model.dropout": 0.1})', 'Arm("a", grid={"train.lr": [1e-6, 0.03]})')
    project.run()
    assert project.table_of("best").index.item() == "a (lr=0.03)"
    assert project.run(objective=("min:accuracy",)).evaluated == []
    assert project.table_of("best").index.item() == "a (lr=1e-06)"
    validation = project.results().metrics.query("split == 'val' and metric == 'accuracy'")
    assert sorted(project.results().runs.objective) == sorted(validation.value)
    again = project.run(objective=("concept_brier",))  # It has to be computed on validation first.
    assert (again.trained, project.table_of("best").index.item()) == ([], "a (lr=0.03)")


def test_only_a_searchs_current_winner_is_reported_and_every_count_agrees(project, capsys):
    project.edit('Arm("a"), Arm("b", {"model.dropout": 0.1})', SEARCHED.replace("1e-3, 0.3", "1e-3, 0.02"))
    project.edit('"train.lr": 0.03', '"train.lr": 0.001')
    seen = set()
    for samples, choices in [(1, "0.01, 3"), (5, "0.01, 3"), (5, "0.01, 3, 1")]:
        project.file.write_text(re.sub(r"Choice\([\d., ]+\)", f"Choice({choices})", project.file.read_text()))
        summarise(project.run(samples=samples, seeds=2, prune=False), "o")
        runs = project.results().runs.sort_values("trial")
        trials, replicates = runs[runs.role == "search"], runs[runs.role == "replicate"]
        assert set(replicates.config_id) == {trials.config_id[trials.objective.idxmax()]}
        assert set(project.recipe().run_id) == set(replicates.run_id)
        seen |= set(replicates.config_id)
        report.main([str(project.out)])
        line = f"{samples + 2} done, 0 "
        assert line in capsys.readouterr().out
        assert line in invoke("status", project.out)
        assert line in (project.out / "report/index.html").read_text()
    assert len(seen) > 1


def test_a_store_that_is_deleted_during_the_sweep_is_a_failure(project):
    def delete(schedule):
        if len(schedule.outcomes) == 2:
            shutil.rmtree(project.out)

    with pytest.raises(analysis.ResultsError, match=r"2 finished run\(s\) were deleted"):
        project.run(before_each=delete)
    assert "4 done, 0 failed, 0 running, 2 waiting" in invoke("status", project.out)
    assert len(project.run().trained) == 2


def test_points_and_arms_that_differ_only_in_their_evaluation_get_all_of_it(project):
    project.edit('Arm("b", {"model.dropout": 0.1})', 'Arm("b", {"eval.metrics": "cka"})')
    schedule = project.run(grid={"eval.policies": ["prefix", "oracle"]})
    assert (len(schedule.trained), schedule.evaluated) == (3, [])
    assert {"mine", "cka", "correction_auc", "correction_auc@oracle"} <= set(project.results().metrics.metric)
    assert project.table_of("matryoshka_table_1")["Accuracy (%) n"].to_dict() == {"a": 3, "b": 3}


def test_a_winner_that_equals_another_arm_is_reported_for_both_and_trained_once(project):
    project.edit('Arm("a")', 'Arm("a", {"eval.metrics": "cka"}, search={"model.dropout": Choice(0.1)})')
    schedule = project.run(samples=2)
    assert len(schedule.trained) == 1 + 3
    assert summarise(schedule, "o").exit_status == 0
    runs = project.table_of("matryoshka_table_1")["Accuracy (%) runs"]
    assert runs["a"] == runs["b"]
    assert project.table_of("alignment").loc["a", "CKA n"] == 3


def test_a_damaged_record_is_not_guessed_at_and_is_written_anew(project):
    project.run(seeds=1)
    (project.out / "plan/edited_study.parquet").write_text("damaged")
    with pytest.raises(analysis.ResultsError, match="Running the study again writes it anew"):
        project.results()
    assert len(project.results(all_runs=True).runs) == 2
    assert project.run(seeds=1).trained == []
    assert len(project.results().runs) == 2
    assert [file.read_text() for file in project.out.glob("damaged/plan/*")] == ["damaged"]


def test_lost_predictions_come_back_from_the_weights(project):
    first, second = project.run(seeds=1).trained
    before = project.results().predictions
    (project.out / f"predictions/{first}.parquet").unlink()
    (project.out / f"sample_scores/{second}.parquet").write_text("cut short")
    again = project.run(seeds=1)
    assert (again.trained, again.evaluated) == ([], [first, second])
    assert project.results().predictions.predicted.tolist() == before.predicted.tolist()
    assert project.results().read("sample_scores").run_id.nunique() == 2
    assert [file.read_text() for file in project.out.glob("damaged/*/*")] == ["cut short"]


def edit_at_random(study, rng, project):
    arms, kinds = (
        study["arms"],
        ["add", "drop", "rename", "rate", "metric", "table", "seeds", "names", "images", "preset"],
    )
    name, kind = rng.choice(list(arms)), rng.choice(kinds)
    unused = rng.choice(sorted(set("pqrstuvwxyz") - set(arms)))
    if kind == "add":
        arms[unused] = float(rng.choice([0.01, 0.03, 0]))
    elif kind == "drop" and len(arms) > 1:
        del arms[name]
    elif kind == "rename":
        arms[unused] = arms.pop(name)
    elif kind == "rate":
        arms[name] = float(rng.choice([0.01, 0.03, 0.1]))
    elif kind == "metric":
        study["metric"] = float(rng.choice([0.2, 0.5, 0.9]))
    elif kind == "table":
        blobs(160, seed=rng.integers(2)).to_csv(project.table, index=False)
    elif kind == "seeds":
        study["seeds"] = int(rng.integers(1, 4))
    elif kind == "names":
        text = project.table.read_text()
        project.table.write_text(
            re.sub("(?i)class", rng.choice(["Class", "CLASS"]), text).replace("feature:", "feature:x")
        )
    elif kind == "images":
        photo_table(project.table.parent, rng.choice(["first", "second"])).replace(project.table)
        Image.new("RGB", (12, 12), rng.choice(["red", "blue"])).save(
            pd.read_csv(project.table).image.map(project.table.parent.joinpath)[0]
        )
    elif kind == "preset":
        study["preset"] = rng.choice(["smoke", "quick", "paper"])


def source_of(study):
    """An arm with a rate of 0 searches for one."""
    arms = [
        f"Arm('{name}', {{'train.lr': {rate}}})" if rate else f"Arm('{name}', search={{'train.lr': Choice(0.01, 0.1)}})"
        for name, rate in study["arms"].items()
    ]
    text = re.sub(r"arms=\[.*\],", f"arms=[{', '.join(arms)}], samples=2,", STUDY)
    text = text.replace("Arm, ", "Arm, ByPreset, ").replace('epochs": 3', 'epochs": ByPreset(1, 2, 3), **SMALL')
    text = text.replace("STUDY = ", "SMALL = {'backbone.for_images': 'small_cnn', 'backbone.image_size': 8}\nSTUDY = ")
    return text.replace("0.1}\n", f"{study['metric']}}}\n").replace("seeds=3", f"seeds={study['seeds']}")


@pytest.mark.parametrize("seed", range(4))
def test_after_any_edits_the_tables_are_those_of_a_fresh_folder(seed, project):
    rng, trained = np.random.default_rng(seed), []
    study = {"arms": {"p": 0.03, "q": 0.01}, "metric": 0.1, "seeds": 2, "preset": "quick"}
    for edits in range(9, -1, -1):
        edit_at_random(study, rng, project)
        project.file.write_text(source_of(study))
        narrowed = {"arms": (rng.choice(list(study["arms"])),), "seeds": 1} if edits and rng.random() < 0.3 else {}
        stop = interrupt_after(rng.integers(3) if edits and rng.random() < 0.3 else 100)

        def before_each(schedule, stop=stop):
            stop(schedule)
            trained.extend(run.job.run_id for run in schedule.runs_in(State.RUNNING) if needs_training(run.job))

        with suppress(Interrupted):
            project.run(preset=study["preset"], before_each=before_each, **narrowed)
    assert len(trained) == len(set(trained))

    fresh = project.out.with_name("fresh")
    sweep_here(project.file, fresh, study["preset"], data=project.table)
    names = [cbmcore.Predictor(cbmcore.export(out, out / "model")).description for out in (project.out, fresh)]
    assert [names[0][key] for key in ("input_names", "target")] == [names[1][key] for key in ("input_names", "target")]
    shown = [analysis.load(out).predictions[["path", "target"]].astype(str) for out in (project.out, fresh)]
    assert shown[0].value_counts(dropna=False).to_dict() == shown[1].value_counts(dropna=False).to_dict()
    edited, expected = analysis.tables(project.results()), analysis.tables(analysis.load(fresh))
    assert edited.keys() == expected.keys()
    for key, table in expected.items():
        pd.testing.assert_frame_equal(edited[key], table, obj=key)
    assert edited["edited_study/own_metrics"].mine.tolist() == [pytest.approx(study["metric"])] * len(study["arms"])
