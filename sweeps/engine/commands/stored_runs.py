"""Working with finished runs: more evaluation, and export."""

import json
from pathlib import Path

from analysis.stats.summary import select_for_budget
from analysis.store.results import load
from cbmcore.base.errors import UserError, unknown
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.exporting.exporter import export
from cbmcore.exporting.weights import Weights
from cbmcore.training.config import section_types
from sweeps.engine.commands.display import say
from sweeps.engine.execution.worker import add_parts, missing_parts
from sweeps.engine.planning.job import Job
from sweeps.engine.planning.plan import part_key
from sweeps.engine.planning.study_files import StudyFile
from sweeps.engine.storage.lease import Lease
from sweeps.engine.storage.store import Row, Store, weights_file

_PROVENANCE = ("run_id", "study", "arm", "seed", "data_fingerprint", "data_notes", "versions", "finished")


def _config_of(row: Row) -> dict[str, object]:
    try:
        keys = [key for section in section_types(row).values() for key in section.dotted_keys()]
    except UserError as error:
        raise UserError(f"{error}\nIf it is your own, pass the file that defines it with --study FILE.py.") from None
    return {key: row[key] for key in keys if key in row}


def evaluate_runs(location: str, settings: EvalConfig, data: Path | None, file: StudyFile | None) -> None:
    """Add parts to every finished replicate that lacks them, from its weights."""
    store, runs = Store(location), load(location, tables=[]).runs
    parts = {name: part_key(name, settings, file) for name in settings.parts()}
    added = 0
    with Lease(store).held():
        for run_id in runs.run_id[(runs.role == "replicate") & (runs.status == "done")]:
            row = store.row(run_id) or {}
            known = row | {"data_path": str(data.absolute()) if data else row["data_path"]}
            job = Job(known, _config_of(row) | settings.dotted(), parts, [], store.location)
            if not (missing := missing_parts(job, row)):
                continue
            if not store.exists(weights_file(run_id)):
                say(f"{row['arm']} {run_id} kept no weights and is skipped.")
                continue
            add_parts(job, row, store)
            say(f"{row['arm']} {run_id}: added {', '.join(missing)}")
            added += 1
    say(f"{added} run(s) evaluated. Next: python -m analysis.report {location}")


def export_run(location: str, run_id: str | None, budget: int | None, target: float, out: Path) -> None:
    store, results = Store(location), load(location, tables=["metrics"])
    if run_id is None:
        run_id, rule = select_for_budget(results, budget)
        say(f"Selected run {run_id}: {rule}")
    matches = results.runs.run_id[results.runs.run_id.str.startswith(run_id)]
    if len(matches) != 1:
        raise unknown("run", run_id, results.runs.run_id)
    row = store.row(matches.iloc[0]) or {}
    if not store.exists(name := weights_file(row["run_id"])):
        raise UserError(f"Run {run_id} ({row['role']}, {row['status']}) kept no weights. Export a finished replicate.")
    provenance = {key: row[key] for key in _PROVENANCE} | {"config": _config_of(row)}
    provenance |= {key: json.loads(row[key]) for key in ("data_notes", "versions")}
    budget = export(Weights.from_bytes(store.read(name), f"{store}/{name}"), out, budget, target, provenance)
    say(f"Wrote {out} with {budget} concepts. Next: cbmsweep predict {out} IMAGE")
