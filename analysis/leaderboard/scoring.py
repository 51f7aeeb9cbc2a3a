"""From a benchmark's stored runs to its entrants."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import numpy as np
import pandas as pd

from analysis.leaderboard.entrants import Entrant, Entries, Score, Setting
from analysis.stats.cells import Absent, Cell
from analysis.stats.people import who_answers
from analysis.stats.sections import Placed, sections
from cbmcore.config.about import BENCHMARK_NOISE
from cbmcore.store.record import ModelKind, StudyRecord
from cbmcore.store.results import StoredResults
from cbmcore.store.specs import Policy, noise_set_name, on_test_set

MOST_QUESTIONS = 32
_REFERENCES = ("majority_accuracy", "probe_accuracy", "concepts_accuracy", "probe_concept_macro_f1")
_ANSWERS = {"after_1": 1, "after_4": 4, "before": 0}
_DIGITS_OF_A_SAMPLE = 3  # Rounding keeps the shipped file small.


def entries_of(results: StoredResults) -> Entries | None:
    """Return the benchmark's entrants in some results, or None if they hold no benchmark."""
    records = [record for record in results.records.values() if record.protocol]
    if not records:
        return None
    placed = [row for section in sections(results) for row in section.placed if row.variant.is_current]
    entrants = [entrant for record in records for entrant in _entrants(record, placed)]
    runs = results.runs[results.runs.study == records[0].name]
    command = f"cbmsweep run {records[0].name} --preset {runs.preset.iloc[0]} --data FOLDER" if len(runs) else ""
    return Entries(entrants, command, json.loads(runs.versions.iloc[0]) if len(runs) else {})


def _entrants(record: StudyRecord, placed: list[Placed]) -> Iterator[Entrant]:
    for arm, place in record.places.items():
        entrant = Entrant(place.task, arm.removesuffix(f" on {place.task}"), place.kind, handicap=place.handicap)
        of_arm = [p for p in placed if p.comparison.study == record.name and p.variant.arm == arm]
        # Format 3 stored the scores under noise as runs of their own.
        clean = [p for p in of_arm if not p.variant.config.get("data.test_noise")]
        if place.left_out:
            yield replace(entrant, absent=place.left_out.rstrip("."))
        elif len(clean) == 1:
            yield _scored(entrant, record, clean[0], next((p for p in of_arm if p not in clean), None))
        elif arm in record.arms:
            why = (
                "a grid or a second objective gave it several configs"
                if clean
                else "it has no finished run that is up to date"
            )
            yield replace(entrant, absent=why)


def _scored(entrant: Entrant, record: StudyRecord, placed: Placed, noisy_twin: Placed | None) -> Entrant:
    comparison = placed.comparison
    variant = placed.variant
    cells = _with_a_perfect_expert(placed, is_control=entrant.kind == ModelKind.CONTROL)
    if noisy_twin:
        cells["noisy_area"] = noisy_twin.comparison.cell(noisy_twin.variant, "correction_auc@random:group")
    interview = _interview_of(placed)
    if interview:
        cells |= {axis: comparison.point_of_curve(variant, interview.label, k) for axis, k in _ANSWERS.items()}
        curve = comparison.curves(variant, interview.label).mean(axis=1)[: MOST_QUESTIONS + 1]
        entrant = replace(entrant, people=who_answers(interview), curve=curve.round(6).tolist())
    references = {metric: comparison.cell(variant, metric) for metric in _REFERENCES}
    samples = comparison.sample_scores("levels", "accuracy", None, variant.run_ids[0])
    return replace(
        entrant,
        setting=_setting(record, placed),
        fingerprint=variant.row["data_fingerprint"],
        scores={axis: _score(cell) for axis, cell in cells.items() if isinstance(cell, Cell)},
        subjects=None if samples is None else np.unique(samples.groups, return_inverse=True)[1].astype(np.int32),
        references={name: fmean(cell.values.values()) for name, cell in references.items() if isinstance(cell, Cell)},
        chosen=variant.chosen,
        handicap=entrant.handicap or _cut_short(placed),
        absent=variant.no_concepts,
    )


def _with_a_perfect_expert(placed: Placed, is_control: bool) -> dict[str, Cell | Absent]:
    """Return the cells of the axes that involve no real person. The control has a counted table for its concepts."""
    policy = "counted_random:group" if is_control else "random:group"
    metrics = {
        "accuracy": "accuracy",
        "area": f"correction_auc@{policy}",
        "corrected": "corrected_accuracy",
        "noisy_area": on_test_set(noise_set_name(BENCHMARK_NOISE), f"correction_auc@{policy}"),
        "concepts": "probe_concept_macro_f1" if is_control else "concept_macro_f1",
        "bypass": "bypass",
        "corrected_bypass": "corrected_bypass",
    }
    cells = {axis: placed.comparison.cell(placed.variant, metric) for axis, metric in metrics.items()}
    if is_control:
        groups = len(placed.comparison.curves(placed.variant, policy)) - 1
        cells["corrected"] = placed.comparison.point_of_curve(placed.variant, policy, groups)
    return cells


def _interview_of(placed: Placed) -> Policy | None:
    """Return the study's `interview` with the most real answers. Protocols 1 and 2 had none."""
    policies = [p for p in placed.comparison.policies if p.name == "interview" and not p.has_perfect_expert]
    return max(policies, key=lambda policy: (policy.second, policy.rates), default=None)


def _score(cell: Cell) -> Score:
    by_seed = {int(cell.seed_of[run_id]): value for run_id, value in cell.values.items()}
    of_runs = [found.scores for found in map(cell.scores_of, cell.values) if found is not None]
    if len(of_runs) < len(by_seed):
        return Score(by_seed)
    return Score(by_seed, np.mean(of_runs, 0).round(_DIGITS_OF_A_SAMPLE).astype(np.float32))


def _cut_short(placed: Placed) -> str:
    """Say if the limit on epochs, and not validation, ended the training of most of its seeds."""
    row = placed.variant.row
    if pd.isna(row["train.patience"]):
        return ""
    history = placed.comparison.rows("history", placed.variant)
    limit = row["train.epochs"]
    by_run = history[history.metric == "loss"].groupby("run_id", observed=True).epoch
    at_the_limit = sum(reached_the_limit(sorted(epochs), limit) for _, epochs in by_run)
    return f"it was still improving after {limit} epochs" if at_the_limit > len(placed.variant.run_ids) / 2 else ""


def reached_the_limit(epochs: list[int], limit: int) -> bool:
    """Whether a run used up a phase of `limit` epochs, given the numbers of the epochs that it trained.

    A phase that stops early leaves a gap up to the next phase's first number. A short warm-up may come before it.
    """
    starts = [epoch for epoch in epochs if epoch - 1 not in epochs]
    before_the_stopped_phase = [following - limit - start for start, following in pairwise(starts)]
    return max([*before_the_stopped_phase, epochs[-1] - starts[-1] + 1]) >= limit


def _setting(record: StudyRecord, placed: Placed) -> Setting:
    """Return a model's setting. Needing fixed features, or having no corrections, doesn't set a model apart."""
    row = placed.variant.row
    flags = record.arms[placed.variant.arm].flags
    entries = [entry for entry in record.entries if entry.labels.arm == placed.variant.arm]
    keys = entries[0].config
    encoder = {key: value for key, value in keys.items() if key.startswith("backbone.")}
    if encoder.get("backbone.frozen") or row["preset"] == "paper":
        encoder.pop("backbone.frozen", None)
    patience = "" if pd.isna(row["train.patience"]) else f", with a patience of {row['train.patience']:g}"
    sampler = flags["sampler"] + ("" if flags["prune"] else ", without pruning")
    objective = ",".join(record.objectives) if placed.variant.no_concepts else row["objective_name"]
    return Setting(
        protocol=record.protocol,
        preset=row["preset"],
        samples=row["data_fingerprint"] if pd.isna(row["samples_key"]) else row["samples_key"],
        encoder=", ".join(f"{key.removeprefix('backbone.')}={value}" for key, value in sorted(encoder.items())),
        training=f"{row['train.epochs']} epochs in batches of {row['train.batch_size']}{patience}",
        search_budget=len({entry.labels.trial for entry in entries if entry.labels.role == "search"}),
        selection=f"{objective} on validation ({sampler})",
        evaluation=f"eval.repeats={keys.get('eval.repeats')}",
    )
