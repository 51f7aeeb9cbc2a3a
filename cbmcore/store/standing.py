"""Which of a store's runs count, for which arms, and with which parts of their evaluation."""

import json
from collections import Counter, defaultdict
from enum import StrEnum

from cbmcore.config.errors import counted
from cbmcore.store.folder import Folder
from cbmcore.store.record import Entry, StudyRecord
from cbmcore.store.rows import Row
from cbmcore.store.runs import StoredRun, part_columns


class Standing(StrEnum):
    """Whether a stored run counts."""

    CURRENT = "current"
    """In its study as that now stands."""
    OUTDATED = "outdated"
    """In its study, but trained by a version of cbmsweep that has since been corrected."""
    RETIRED = "left"
    """No longer in its study."""


class StudyEntries:
    """The entries of all of a store's studies, by run."""

    def __init__(self, records: list[StudyRecord]) -> None:
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for record in records:
            for entry in record.entries:
                self._entries[entry.run_id].append(entry)
        self.notices = _Notices(records)

    def is_retired(self, run_id: str) -> bool:
        return run_id not in self._entries

    def uses(self, row: Row, all_runs: bool) -> list[Row]:
        """The run's row once for each arm that it serves, with that arm's labels and only the parts that count."""
        stored = StoredRun.of(row)
        entries = self._entries.get(row["run_id"], [])
        common = row | {"score_levels": None}
        rows = [common | self._columns_for(entry, stored) for entry in entries]
        if all_runs and all(entry.labels.study != row["study"] for entry in entries):
            rows.append(common | {"standing": Standing.RETIRED.value})
        return rows

    def _columns_for(self, entry: Entry, stored: StoredRun) -> Row:
        current = stored.current_parts(entry.parts)
        is_outdated = stored.training_version != entry.training_version and stored.status != "failed"
        self.notices.add(entry, is_outdated, (entry.parts.keys() & stored.parts.keys()) - set(current))
        entry = entry.with_progress(stored)
        return (
            vars(entry.labels)
            | entry.fresh_columns
            | part_columns({name: stored.parts[name] for name in current})
            | {
                "objective": entry.objective,
                "objective_2": entry.objective_2,
                "score_levels": json.dumps(entry.score_levels),
                "standing": (Standing.OUTDATED if is_outdated else Standing.CURRENT).value,
            }
        )


class _Notices:
    """What a reader must be told of the runs that were looked up."""

    def __init__(self, records: list[StudyRecord]) -> None:
        self.records = records
        self.outdated_runs: dict[str, list[str]] = {record.name: [] for record in records}
        """Per study, the arm of each."""
        self.outdated_parts: dict[str, dict[str, list[str]]] = {record.name: {} for record in records}
        """Per study and part, the arm of each run."""

    def add(self, entry: Entry, is_outdated: bool, outdated_parts: set[str]) -> None:
        study = entry.labels.study
        arm = entry.labels.arm
        if is_outdated:
            self.outdated_runs[study].append(arm)
        for part in outdated_parts:
            self.outdated_parts[study].setdefault(part, []).append(arm)

    def texts(self, statuses: dict[str, str], only: str | None) -> list[str]:
        texts = []
        for record in self.records:
            if only not in (None, record.name):
                continue
            if record.arms_not_run:
                texts.append(f"{record.name}: not run yet: {', '.join(record.arms_not_run)}.")
            pending = Counter(record.pending_by_arm(statuses))
            if pending:
                texts.append(
                    f"{record.name}: the study as it now stands lacks {_runs_of(pending)}. Running it again "
                    "completes it."
                )
            outdated = Counter(self.outdated_runs[record.name])
            if outdated:
                texts.append(
                    f"{record.name}: a version of cbmsweep that has since been corrected trained {_runs_of(outdated)}. "
                    f"Such runs are marked, and never averaged with newer runs. To retrain: {record.redo_command}"
                )
            for part, arms in sorted(self.outdated_parts[record.name].items()):
                texts.append(
                    f"{record.name}: the stored values of {part} are out of date for {_runs_of(Counter(arms))}, and "
                    "are left out. Running the study again recomputes them, where the weights were kept."
                )
        return texts


def _runs_of(arms: Counter[str]) -> str:
    return f"{counted(arms.total(), 'run')} of {', '.join(sorted(arms))}"


def retired_notice(folder: Folder, count: int) -> str:
    return (
        f"Runs that have left their study aren't shown: {count:,} in {folder}. The report's --all-runs shows them, and "
        "`cbmsweep clean` lists them."
    )
