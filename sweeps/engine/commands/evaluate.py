"""The `evaluate` command: more metrics for finished runs, or fresh ones, from their weights."""

import shlex
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from analysis.stats.comparison import comparisons
from analysis.store.folder import Folder, without_credentials
from analysis.store.reader import Reader
from analysis.store.record import Entry, StudyRecord, write_record
from analysis.store.runs import Row, StoredRun
from analysis.store.schema import ResultsError
from cbmcore.base.errors import UserError
from cbmcore.evaluation.catalogue import find_part, parts_for
from cbmcore.evaluation.correcting.corrections import policy_part
from cbmcore.evaluation.correcting.costs import read_costs
from cbmcore.evaluation.correcting.policy import Policy
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.evaluation.part import Part
from cbmcore.swept import Stored
from cbmcore.training.config import RunConfig
from sweeps.engine.commands.display import say
from sweeps.engine.execution.measuring import add_parts
from sweeps.engine.planning.job import missing_parts
from sweeps.engine.planning.own_code import OwnCode
from sweeps.engine.planning.parts import PartRequest, parse_objectives, repeats_in, request_for
from sweeps.engine.storage.lease import Lease
from sweeps.engine.storage.store import Store

_ALWAYS = ("levels", "imbalance")


@dataclass(frozen=True)
class _Asked:
    parts: list[Part]
    repeats: int
    force: bool
    data: Path | None
    code: OwnCode


def evaluate_runs(location: str, settings: EvalConfig, force: bool, data: Path | None, study: Path | None) -> None:
    """Give each reported run the parts that `settings` names, and bring its other parts up to date."""
    parts = [part for metric in settings.metrics for part in parts_for(metric)]
    parts += [policy_part(Policy.parse(label)) for label in settings.policies]
    asked = _Asked(parts, settings.repeats, force, data, OwnCode(study))
    top = Folder(location)
    if not (folders := top.stores()):
        raise ResultsError(f"{top} holds no finished runs. Give the folder that a sweep's --out named.")
    count = 0
    for folder in folders:
        store = Store(folder.location)
        with Lease(store).held():
            count += _Evaluator(store, asked).run()
    say(f"{count} run(s) evaluated. Next: python -m analysis.report {shlex.quote(without_credentials(location))}")


class _Evaluator:
    """Of one store."""

    def __init__(self, store: Store, asked: _Asked) -> None:
        self._store, self._asked = store, asked
        reader = Reader(tables=[])
        reader.add(store)
        self._results = reader.results()
        self._records = list(self._results.records.values())
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for record in self._records:
            for entry in record.entries:
                self._entries[entry.run_id].append(entry)
        self._requests: dict[str, dict[str, PartRequest]] = {}
        """For each run that was looked at, the parts that it should now have."""

    def run(self) -> int:
        reported: dict[str, str] = {}
        for comparison in comparisons(self._results):
            reported |= {run_id: variant.arm for variant in comparison.variants for run_id in variant.run_ids}
        try:
            return sum(self._evaluate(run_id, arm) for run_id, arm in reported.items())
        finally:
            for record in self._records:
                write_record(self._store, self._updated(record))

    def _evaluate(self, run_id: str, arm: str) -> bool:
        row = self._store.row(run_id)
        if row is None:
            return False
        source, stored = Stored(self._store, row), StoredRun.of(row)
        config = source.run_config()
        if self._asked.code.key_of_config(config) != row["code"]:
            say(f"{arm} {run_id} is skipped: your code has changed since it was trained. Run the study again.")
            return False
        requests = self._requests[run_id] = self._requests_for(config, stored)
        names = missing_parts(requests, stored)
        if self._asked.force:
            names = list(dict.fromkeys(names + ([part.name for part in self._asked.parts] or list(requests))))
        if not names:
            return False
        if not self._store.has_weights(run_id):
            say(f"{arm} {run_id} kept no weights and is skipped.")
            return False

        entries, objectives = self._entries[run_id], []
        with suppress(UserError):  # The objective may be a metric from a file that wasn't given.
            objectives = parse_objectives(row["objective_name"].split(","))
        score_levels = entries[0].score_levels if entries else self._version_1_score_levels(row)
        run = source.open(self._asked.data)
        add_parts(self._store, row, run, {name: requests[name] for name in names}, score_levels, objectives)
        say(f"{arm} {run_id}: computed {', '.join(names)}")
        return True

    def _version_1_score_levels(self, row: Row) -> list[int]:
        """Such a store doesn't say which levels `score` averages. They are those that all of its search's runs have."""
        runs = self._results.runs
        labels = [row["levels"], *runs.levels[runs.search_id == row["search_id"]]]
        return sorted(set.intersection(*({int(level) for level in label.split("-")} for label in labels)))

    def _requests_for(self, config: RunConfig, stored: StoredRun) -> dict[str, PartRequest]:
        entries, asked = self._entries[stored.run_id], self._asked
        if entries:
            keys = {name: key for entry in entries for name, key in entry.parts.items()}
        else:  # From a version 1 store.
            keys = dict.fromkeys([*_ALWAYS, "predictions"], "") | {name: s.key for name, s in stored.parts.items()}
        parts = {}
        for name, key in keys.items():
            with suppress(UserError):  # A metric from a file that wasn't given stays as it is.
                parts[name] = find_part(name), repeats_in(key)
        parts |= {part.name: (part, asked.repeats) for part in asked.parts}
        with_scores = "predictions" in parts
        costs = read_costs(entries[0].config.get("eval.costs", "") if entries else "")
        return {
            name: request_for(part, config.model_type, repeats, asked.code.key_of, with_scores, costs=costs)
            for name, (part, repeats) in parts.items()
        }

    def _updated(self, record: StudyRecord) -> StudyRecord:
        entries, added = [], dict(record.added_parts)
        for entry in record.entries:
            if entry.run_id in self._requests:
                keys = {name: request.state.key for name, request in self._requests[entry.run_id].items()}
                own = {part.name for part in self._asked.parts} | entry.parts.keys()
                added |= {name: keys[name] for name in own & keys.keys() if name in added or name not in entry.parts}
                entry = replace(entry, parts=entry.parts | {name: keys[name] for name in keys if name in own})
                row = self._store.row(entry.run_id)
                entry = entry.with_progress(None if row is None else StoredRun.of(row))
            entries.append(entry)
        return replace(record, entries=entries, added_parts=added)
