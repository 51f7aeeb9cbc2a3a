"""From a benchmark's runs to one score for each task, model, axis and seed."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from statistics import fmean, mode
from typing import Any, NamedTuple, Self

from analysis.stats.cells import Cell
from analysis.stats.sections import Placed, sections
from cbmcore.config.about import BENCHMARK_NOISE
from cbmcore.config.errors import ResultsError
from cbmcore.store.record import StudyRecord
from cbmcore.store.results import StoredResults
from cbmcore.store.specs import noise_set_name, noise_share, on_test_set

FORMAT_VERSION = 2
SHIPPED = Path(__file__).parent / "shipped.json"


class Axis(NamedTuple):
    """One column of the leaderboard."""

    title: str
    higher_is_better: bool = True
    scale: float = 100
    digits: int = 1


AXES = {
    "accuracy": Axis("Accuracy"),
    "concepts": Axis("Concept F1"),
    "random_area": Axis("Area, random"),
    "best_area": Axis("Area, best policy"),
    "questions": Axis("Questions", higher_is_better=False, scale=1, digits=2),
    "erring_questions": Axis("Questions, with errors", higher_is_better=False, scale=1, digits=2),
    "corrected": Axis("All corrected"),
    "noisy_area": Axis("Area under noise"),
    "bypass": Axis("Bypass", higher_is_better=False),
    "corrected_bypass": Axis("Bypass, corrected", higher_is_better=False),
    "seconds": Axis("Training (s)", higher_is_better=False, scale=1),
}
NEVER = 1e6
"""The questions of a run whose errors never halve."""
REFERENCES = {"majority": "The commonest class", "probe": "A linear probe", "concepts": "The true concepts"}
_METRICS = {
    "accuracy": "accuracy",
    "concepts": "concept_macro_f1",
    "random_area": "correction_auc@random:group",
    "best_area": "best_policy_auc",
    "corrected": "corrected_accuracy",
    "bypass": "bypass",
    "corrected_bypass": "corrected_bypass",
}
_QUESTIONS = {"questions": "questions_to_halve", "erring_questions": "erring_questions_to_halve"}
_TRIED = "tried@"


@dataclass(frozen=True)
class Setting:
    """All that must be the same for two models' rows to share a table."""

    protocol: str
    preset: str
    data: str
    """Its fingerprint."""
    encoder: str
    training: str
    search_budget: int
    selection: str
    evaluation: str

    def differences(self, shipped: Self) -> list[str]:
        pairs = {
            info.name.replace("_", " "): (getattr(self, info.name), getattr(shipped, info.name))
            for info in fields(self)
        }
        return [f"{name} is {ours}, not {theirs}" for name, (ours, theirs) in pairs.items() if ours != theirs]


@dataclass(frozen=True)
class Entrant:
    """One model on one task."""

    task: str
    model: str
    setting: Setting | None = None
    """None if it has no result."""
    scores: dict[str, list[float]] = field(default_factory=dict)
    """By axis, one a seed."""
    policy: str = ""
    """The one that most seeds chose on validation."""
    tried: list[str] = field(default_factory=list)
    """The policies that they chose among."""
    chosen: str = ""
    """What its search settled on."""
    absent: str = ""
    """Why it lacks the scores that it lacks."""
    test_samples: int = 0
    hardware: str = ""
    references: dict[str, float] = field(default_factory=dict)
    """The accuracy of each of `REFERENCES` on its data."""


@dataclass(frozen=True)
class Scores:
    """All entrants of one benchmark sweep, with the command and the library versions that gave them."""

    entrants: list[Entrant]
    command: str
    versions: dict[str, str]

    def to_json(self) -> str:
        rows = ",\n".join(json.dumps(asdict(entrant)) for entrant in self.entrants)
        head = json.dumps({"format_version": FORMAT_VERSION, "command": self.command, "versions": self.versions})
        return f'{head[:-1]}, "entrants": [\n{rows}\n]}}\n'

    def updated_by(self, new: Self) -> Self:
        """`new`, and those tasks of its protocol that it hasn't run."""
        protocols = {entrant.setting.protocol for entrant in new.entrants if entrant.setting}
        tasks = {e.task for e in self.entrants if e.setting and e.setting.protocol in protocols}
        tasks -= {entrant.task for entrant in new.entrants if entrant.setting}
        kept = [entrant for entrant in self.entrants if entrant.task in tasks]
        return replace(new, entrants=[*kept, *(entrant for entrant in new.entrants if entrant.task not in tasks)])

    @classmethod
    def read(cls, file: Path = SHIPPED) -> Self:
        stored = json.loads(file.read_text("utf-8"))
        if stored["format_version"] > FORMAT_VERSION:
            raise ResultsError(f"{file} has format version {stored['format_version']}. Upgrade cbmsweep to read it.")
        entrants = [
            Entrant(**row | {"setting": row["setting"] and Setting(**row["setting"])}) for row in stored["entrants"]
        ]
        return cls(entrants, stored["command"], stored["versions"])


def scores_of(results: StoredResults) -> Scores | None:
    """Return the benchmark's scores in some results, or None if they hold no benchmark."""
    records = [record for record in results.records.values() if record.protocol]
    if not records:
        return None
    placed = [row for section in sections(results) for row in section.placed if row.variant.is_current]
    entrants = [entrant for record in records for entrant in _entrants(record, placed)]
    runs = results.runs[results.runs.study == records[0].name]
    command = f"cbmsweep run {records[0].name} --preset {runs.preset.iloc[0]} --data FOLDER" if len(runs) else ""
    return Scores(entrants, command, json.loads(runs.versions.iloc[0]) if len(runs) else {})


def _entrants(record: StudyRecord, placed: list[Placed]) -> Iterator[Entrant]:
    for arm, place in record.places.items():
        entrant = Entrant(place.task, arm.removesuffix(f" on {place.task}"))
        of_arm = [p for p in placed if p.comparison.study == record.name and p.variant.arm == arm]
        clean = [p for p in of_arm if not p.variant.config.get("data.test_noise")]
        if place.left_out:
            yield replace(entrant, absent=place.left_out.rstrip("."))
        elif len(clean) == 1:
            yield _scored(entrant, record, clean[0], next((p for p in of_arm if p not in clean), None))
        elif arm in record.arms:
            why = "a grid or a second objective gave it several configs" if clean else "none of its runs has finished"
            yield replace(entrant, absent=why)


def _by_run(row: Placed | None, metric: str) -> dict[str, float]:
    cell = row and row.comparison.cell(row.variant, metric)
    return cell.values if isinstance(cell, Cell) else {}


def _scored(entrant: Entrant, record: StudyRecord, clean: Placed, noisy: Placed | None) -> Entrant:
    comparison = clean.comparison
    variant = clean.variant
    values = {axis: _by_run(clean, metric) for axis, metric in _METRICS.items()}
    noise = next(filter(None, map(noise_share, comparison.test_sets)), BENCHMARK_NOISE)
    values["noisy_area"] = _by_run(clean, on_test_set(noise_set_name(noise), _METRICS["random_area"]))
    if noisy:  # Format 3 stored the scores under noise as runs of their own.
        noise = noisy.variant.config["data.test_noise"]
        values["noisy_area"] = _by_run(noisy, _METRICS["random_area"])
    for axis, metric in _QUESTIONS.items():
        values[axis] = dict.fromkeys(values["best_area"], NEVER) | _by_run(clean, metric)
    values["seconds"] = (
        comparison.runs.drop_duplicates("run_id").set_index("run_id").train_seconds[list(variant.run_ids)]
    )
    tried = {name.removeprefix(_TRIED): _by_run(clean, name) for name in comparison.metrics if name.startswith(_TRIED)}
    tried = {policy: areas for policy, areas in tried.items() if areas}
    references = {name: _by_run(clean, f"{name}_accuracy") for name in REFERENCES}
    return replace(
        entrant,
        setting=_setting(record, clean, noise),
        scores={axis: [round(v, 5) for _, v in values[axis].items()] for axis in AXES if len(values[axis])},
        policy=mode(_winner(tried, run_id) for run_id in values["best_area"]) if tried else "",
        tried=list(tried),
        chosen=variant.chosen,
        absent=variant.no_concepts,
        test_samples=round(comparison.mean(variant, "samples")),
        hardware=variant.row["hardware"],
        references={name: round(fmean(found.values()), 5) for name, found in references.items() if found},
    )


def _winner(areas: dict[str, dict[str, float]], run_id: str) -> str:
    return max(areas, key=lambda policy: areas[policy][run_id])


def _setting(record: StudyRecord, clean: Placed, noise: float) -> Setting:
    """Return a model's setting. Needing fixed features, or having no corrections, doesn't set a model apart."""
    row = clean.variant.row
    flags = record.arms[clean.variant.arm].flags
    entries = [entry for entry in record.entries if entry.labels.arm == clean.variant.arm]
    keys: dict[str, Any] = entries[0].config
    encoder = [f"{key.removeprefix('backbone.')}={value}" for key, value in keys.items() if key.startswith("backbone.")]
    encoder = [
        text for text in encoder if text != "frozen=True" and (text != "frozen=False" or row["preset"] != "paper")
    ]
    sampler = flags["sampler"] + ("" if flags["prune"] else ", without pruning")
    objective = ",".join(record.objectives) if clean.variant.no_concepts else row["objective_name"]
    return Setting(
        protocol=record.protocol,
        preset=row["preset"],
        data=row["data_fingerprint"],
        encoder=", ".join(sorted(encoder)).removeprefix("name="),
        training=f"{row['train.epochs']} epochs in batches of {row['train.batch_size']}",
        search_budget=len({entry.labels.trial for entry in entries if entry.labels.role == "search"}),
        selection=f"{objective} on validation ({sampler})",
        evaluation=f"{keys.get('eval.policies')} x {keys.get('eval.repeats')}, noise {noise:g} on images",
    )
