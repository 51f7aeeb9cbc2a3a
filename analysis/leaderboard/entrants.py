"""What the leaderboard knows of one model on one task."""

from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from analysis.stats.cells import Absent, Cell
from cbmcore.store.record import ModelKind
from cbmcore.store.uncertainty import SampleScores

AXES = {
    "after_1": "After 1",
    "after_4": "After 4",
    "before": "Before any",
    "accuracy": "Accuracy",
    "area": "Area",
    "corrected": "All corrected",
    "noisy_area": "Area, noise",
    "concepts": "Concept F1",
    "bypass": "Bypass",
    "corrected_bypass": "Bypass, corrected",
}
"""The title of each score. The first three are accuracies after so many real answers."""
KINDS = (*ModelKind, "")
"""The kinds of model, in the order shown. Results of protocols 1 and 2 have the empty one."""


class Score(NamedTuple):
    """One model's result on one axis."""

    by_seed: dict[int, float]
    by_sample: NDArray[np.float32] | None = None
    """Each test sample's score, as a mean over the seeds. NaN marks a sample that wasn't scored."""

    @property
    def mean(self) -> float:
        return fmean(self.by_seed.values())


@dataclass(frozen=True)
class Setting:
    """All that must be the same for two models' rows to share a table."""

    protocol: str
    preset: str
    samples: str
    """A key of their names, labels and splits."""
    encoder: str
    training: str
    search_budget: int
    selection: str
    evaluation: str

    def differences(self, shipped: Self) -> list[str]:
        """Say how it differs from the shipped setting, in clauses that can follow "its"."""
        clauses = []
        for name in (info.name for info in fields(self)):
            ours = getattr(self, name)
            theirs = getattr(shipped, name)
            if ours != theirs and name == "samples":
                clauses.append("samples have other names, labels, answers or splits")
            elif ours != theirs:
                clauses.append(f"{name.replace('_', ' ')} is {ours}, not {theirs}")
        return clauses


@dataclass(frozen=True, eq=False)
class Entrant:
    """One model on one task."""

    task: str
    model: str
    kind: str = ""
    """A `ModelKind`, or empty under protocols 1 and 2."""
    setting: Setting | None = None
    """None if it has no result."""
    fingerprint: str = ""
    """Of its data, pixels included."""
    scores: dict[str, Score] = field(default_factory=dict)
    """By axis."""
    subjects: NDArray[np.int32] | None = None
    """The subject of each test sample."""
    people: str = ""
    """Who gave the answers, in words."""
    curve: list[float] = field(default_factory=list)
    """The mean accuracy after 0, 1, 2 ... of those answers."""
    references: dict[str, float] = field(default_factory=dict)
    """What its data gives without a concept model, by metric."""
    chosen: str = ""
    """What its search settled on."""
    handicap: str = ""
    """How the budget holds it back, if it does. It then has no rank."""
    absent: str = ""
    """Why it lacks the scores that it lacks."""

    def cell(self, axis: str) -> Cell | Absent:
        """Return a score as a table's cell, which can be paired with another model's by seed and by sample."""
        if axis not in self.scores:
            return Absent.NOT_APPLICABLE
        score = self.scores[axis]
        values = {f"seed {seed}": value for seed, value in score.by_seed.items()}

        def scores_of(run: str) -> SampleScores | None:
            """Move the seeds' mean to this seed's. That counts their noise twice, so an interval is a little wide."""
            if score.by_sample is None or self.subjects is None:
                return None
            by_sample = score.by_sample.astype(float)
            return SampleScores(by_sample - np.nanmean(by_sample) + values[run], self.subjects)

        seed_of = dict(zip(values, score.by_seed, strict=True))
        return Cell(values, seed_of=seed_of, scores_of=scores_of, shows_spread=False, is_rate="bypass" not in axis)


@dataclass(frozen=True)
class Entries:
    """All entrants of a benchmark sweep, with the command and the library versions that gave them."""

    entrants: list[Entrant]
    command: str
    versions: dict[str, str]

    @property
    def protocol(self) -> str:
        return next((entrant.setting.protocol for entrant in self.entrants if entrant.setting), "")
