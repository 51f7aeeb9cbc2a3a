"""From a benchmark's runs to one score for each task, model, axis and seed."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from analysis.stats.cells import Cell
from analysis.stats.sections import Placed, sections
from cbmcore.base.errors import ResultsError
from cbmcore.store.record import StudyRecord
from cbmcore.store.results import StoredResults

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent / "shipped.json"


class Axis(NamedTuple):
    """One column of the leaderboard."""

    title: str
    higher_is_better: bool = True
    scale: float = 100


AXES = {
    "accuracy": Axis("Accuracy"),
    "concepts": Axis("Concept F1"),
    "random_area": Axis("Area, random"),
    "best_area": Axis("Area, best policy"),
    "corrected": Axis("All corrected"),
    "noisy_area": Axis("Area under noise"),
    "leakage": Axis("Leakage", higher_is_better=False),
    "seconds": Axis("Training (s)", higher_is_better=False, scale=1),
}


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
    """Its best on validation."""
    chosen: str = ""
    """What its search settled on."""
    absent: str = ""
    """Why it lacks the scores that it lacks."""
    test_samples: int = 0
    hardware: str = ""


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
    """None if the results hold no benchmark."""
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
        of_arm = [p for p in placed if p.comparison.study == record.name and p.variant.arm == arm]
        clean = [p for p in of_arm if not p.variant.config.get("data.test_noise")]
        if place.left_out:
            yield Entrant(place.task, place.model, absent=place.left_out.rstrip("."))
        elif len(clean) == 1:
            yield _entrant(record, place.task, clean[0], next((p for p in of_arm if p not in clean), None))
        elif arm in record.arms:
            why = "a grid or a second objective gave it several configs" if clean else "none of its runs has finished"
            yield Entrant(place.task, place.model, absent=why)


def _entrant(record: StudyRecord, task: str, clean: Placed, noisy: Placed | None) -> Entrant:
    c, variant = clean.comparison, clean.variant
    areas = {policy: area for policy, area in c.policies.items() if isinstance(c.cell(variant, area), Cell)}
    random = next((area for policy, area in areas.items() if policy.name == "random"), "")
    usable = {policy: area for policy, area in areas.items() if not policy.is_oracle}
    best = max(usable, key=lambda policy: c.mean(variant, usable[policy], split="val"), default=None)
    cells = {
        "accuracy": c.cell(variant, "accuracy"),
        "concepts": c.cell(variant, "concept_macro_f1"),
        "random_area": c.cell(variant, random),
        "best_area": c.cell(variant, usable[best]) if best else "",
        "corrected": c.cell(variant, "corrected_accuracy"),
        "noisy_area": noisy.comparison.cell(noisy.variant, random) if noisy else "",
    }
    scores = {axis: list(cell.values.values()) for axis, cell in cells.items() if isinstance(cell, Cell)}
    leakage, floor = c.cell(variant, "ctl"), c.cell(variant, "ctl_floor")
    if isinstance(leakage, Cell) and isinstance(floor, Cell):
        scores["leakage"] = [value - floor.values[run_id] for run_id, value in leakage.values.items()]
    scores["seconds"] = (
        c.runs.drop_duplicates("run_id").set_index("run_id").train_seconds[list(variant.run_ids)].tolist()
    )
    return Entrant(
        task=task,
        model=variant.model,
        setting=_setting(record, clean, noisy),
        scores={axis: [round(value, 5) for value in values] for axis, values in scores.items()},
        policy=best.label if best else "",
        chosen=variant.chosen,
        absent=variant.no_concepts,
        test_samples=round(c.mean(variant, "samples")),
        hardware=variant.row["hardware"],
    )


def _setting(record: StudyRecord, clean: Placed, noisy: Placed | None) -> Setting:
    """A model that needs fixed features is frozen in every preset, so that alone doesn't set it apart."""
    row, flags = clean.variant.row, record.arms[clean.variant.arm].flags
    entries = [entry for entry in record.entries if entry.labels.arm == clean.variant.arm]
    keys: dict[str, Any] = entries[0].config
    encoder = [f"{key.removeprefix('backbone.')}={value}" for key, value in keys.items() if key.startswith("backbone.")]
    encoder = [
        text for text in encoder if text != "frozen=True" and (text != "frozen=False" or row["preset"] != "paper")
    ]
    sampler = flags["sampler"] + ("" if flags["prune"] else ", without pruning")
    noise = f", noise {noisy.variant.config['data.test_noise']:g}" if noisy else ""
    return Setting(
        protocol=record.protocol,
        preset=row["preset"],
        data=row["data_fingerprint"],
        encoder=", ".join(sorted(encoder)).removeprefix("name="),
        training=f"{row['train.epochs']} epochs in batches of {row['train.batch_size']}",
        search_budget=len({entry.labels.trial for entry in entries if entry.labels.role == "search"}),
        selection=f"{row['objective_name']} on validation ({sampler})",
        evaluation=f"{keys.get('eval.policies')} x {keys.get('eval.repeats')}{noise}",
    )
