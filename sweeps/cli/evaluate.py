"""The `evaluate` command: more metrics for finished runs, or fresh ones, from their weights."""

import shlex
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from cbmcore.config.errors import UserError, without_credentials
from cbmcore.data.dataset import Dataset
from cbmcore.data.test_sets import FurtherTestSet, parse_test_sets
from cbmcore.data.words import listed
from cbmcore.evaluation.catalogue import find_part, parts_for
from cbmcore.evaluation.costs import read_costs
from cbmcore.evaluation.curves.corrections import policy_part
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.evaluation.further_sets import TEST_SET_PREFIX, further_set_part
from cbmcore.evaluation.part import Part
from cbmcore.evaluation.policies.policy import parse_policy
from cbmcore.store.folder import Folder
from cbmcore.store.lease import Lease
from cbmcore.store.reader import Reader
from cbmcore.store.record import Entry, StudyRecord, write_record
from cbmcore.store.runs import PartKey, StoredRun
from cbmcore.store.writer import Store
from cbmcore.swept import Stored
from cbmcore.training.config import RunConfig
from sweeps.engine.display import say
from sweeps.engine.execution.measuring import add_parts
from sweeps.engine.planning.job import evaluation_of, missing_parts
from sweeps.engine.planning.own_code import OwnCode
from sweeps.engine.planning.parts import PartRequest, Requester, parse_objectives


@dataclass(frozen=True)
class _Request:
    """The flags of `evaluate`."""

    parts: list[Part]
    test_sets: list[FurtherTestSet]
    repeats: int
    force: bool
    data: Path | None
    code: OwnCode


def evaluate_runs(
    location: str, settings: EvalConfig, test_sets: str, force: bool, data: Path | None, study: Path | None
) -> None:
    """Give each reported run the parts that `settings` and `test_sets` name, and bring its other parts up to date."""
    parts = [part for metric in settings.metrics for part in parts_for(metric)]
    parts += [policy_part(parse_policy(label)) for label in settings.policies]
    further_sets = parse_test_sets(test_sets)
    parts += [further_set_part(further.name) for further in further_sets]
    asked = _Request(parts, further_sets, settings.repeats, force, data, OwnCode(study))
    count = 0
    for folder in Folder(location).required_stores():
        store = Store(folder.location)
        with Lease(store).held():
            count += _Evaluator(store, asked).run()
    say(f"{count} run(s) evaluated. Next: cbmsweep report {shlex.quote(without_credentials(location))}")


class _Evaluator:
    """Brings the runs of one store up to date."""

    def __init__(self, store: Store, asked: _Request) -> None:
        self._store = store
        self._request = asked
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
        self._computed = False
        self._load_test_set = cache(_load_and_say)

    def run(self) -> int:
        reported = self._results.runs.query("status == 'done' and role == 'replicate'").drop_duplicates("run_id")
        try:
            return sum(map(self._evaluate, reported.run_id, reported.arm))
        finally:
            if self._computed or not sys.exception():  # A refusal changes nothing.
                for record in self._records:
                    write_record(self._store, self._updated(record))

    def _evaluate(self, run_id: str, arm: str) -> bool:
        row = self._store.row(run_id)
        entry = self._entries[run_id][0]
        if row is None:
            return False
        source = Stored(self._store, row | entry.fresh_columns)
        stored = StoredRun.of(row)
        config = source.run_config()
        if self._request.code.key_of_config(config) != row["code"]:
            say(f"{arm} {run_id} is skipped: your code has changed since it was trained. Run the study again.")
            return False
        requests = self._requests_for(source, config, run_id)
        names = missing_parts(requests, stored)
        if self._request.force:
            names = list(dict.fromkeys(names + ([part.name for part in self._request.parts] or list(requests))))
        is_evaluated = bool(names) and self._store.has_weights(run_id)
        if is_evaluated:
            objectives = []
            with suppress(UserError):  # The objective may be a metric from a file that wasn't given.
                objectives = parse_objectives(row["objective_name"].split(","))
            run = source.open(self._request.data)
            add_parts(self._store, row, run, {name: requests[name] for name in names}, entry.score_levels, objectives)
            self._computed = True
        if names:
            say(
                f"{arm} {run_id}"
                + (f": computed {', '.join(names)}" if is_evaluated else " kept no weights and is skipped.")
            )
        self._requests[run_id] = requests
        return is_evaluated

    def _requests_for(self, source: Stored, config: RunConfig, run_id: str) -> dict[str, PartRequest]:
        entries = self._entries[run_id]
        asked = self._request
        keys = {name: key for entry in entries for name, key in entry.parts.items()}
        parts = {}
        for name, key in keys.items():
            with suppress(UserError):  # A metric from a file that wasn't given stays as it is.
                parts[name] = find_part(name), key.repeats or 1
        parts |= {part.name: (part, asked.repeats) for part in asked.parts}
        costs = read_costs(entries[0].config.get("eval.costs", ""))
        names = max(key.names for key in keys.values())
        requester = Requester(config.model_type, asked.code, costs, names)
        if any(part.reads_people for part, _ in parts.values()):
            requester = replace(requester, people=source.dataset(asked.data).people_key)
        if source.row["classes"] == 2:
            requester = replace(requester, rule=source.dataset(asked.data).rule_key)
        plain = {name: settings for name, settings in parts.items() if not name.startswith(TEST_SET_PREFIX)}
        requests = {name: requester.request(*plain[name], with_scores="predictions" in parts) for name in plain}
        return requests | self._test_set_requests(source, requester, entries[0], keys)

    def _test_set_requests(
        self, source: Stored, requester: Requester, entry: Entry, keys: dict[str, PartKey]
    ) -> dict[str, PartRequest]:
        """Return the requests for the sets that are asked for, and for those that the run has and that are at hand."""
        asked = self._request
        of_study = {further.name: further for further in parse_test_sets(entry.config.get("data.test_sets", ""))}
        for further in asked.test_sets:
            if of_study.get(further.name, further) != further:
                raise UserError(f"The study has another test set called {further.name}. Give this one its own name.")
        added = [further for record in self._records for further in parse_test_sets(record.added_test_sets)]
        settings = evaluation_of(entry.config)
        requests: dict[str, PartRequest] = {}
        for further in {further.name: further for further in (*added, *of_study.values(), *asked.test_sets)}.values():
            key = keys.get(TEST_SET_PREFIX + further.name)
            if further in asked.test_sets or (key and (not further.path or Path(further.path).exists())):
                loaded = {further: self._load_test_set(further, source.dataset(asked.data))}
                as_stored = {"under_noise": tuple(listed(key.policies)), "repeats": key.repeats} if key else {}
                requests |= requester.test_set_requests(loaded, settings.model_copy(update=as_stored))
        return requests

    def _updated(self, record: StudyRecord) -> StudyRecord:
        entries = []
        added = dict(record.added_parts)
        for entry in record.entries:
            if entry.run_id in self._requests:
                keys = {name: request.state.key for name, request in self._requests[entry.run_id].items()}
                wanted = {part.name for part in self._request.parts} | entry.parts.keys()
                added |= {name: keys[name] for name in wanted & keys.keys() if name in added or name not in entry.parts}
                entry = replace(entry, parts=entry.parts | {name: keys[name] for name in keys if name in wanted})
                row = self._store.row(entry.run_id)
                entry = entry.with_progress(None if row is None else StoredRun.of(row))
            entries.append(entry)
        test_sets = {
            further.name: further for further in (*parse_test_sets(record.added_test_sets), *self._request.test_sets)
        }
        added_sets = [str(further) for name, further in test_sets.items() if TEST_SET_PREFIX + name in added]
        return replace(record, entries=entries, added_parts=added, added_test_sets=",".join(added_sets))


def _load_and_say(further: FurtherTestSet, dataset: Dataset) -> Dataset:
    loaded = further.load(dataset)
    for note in loaded.notes:
        say(f"Note: The test set {further.name}: {note}")
    return loaded
