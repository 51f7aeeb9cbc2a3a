"""Which rows may share a table, and how each compares with the control."""

from collections import defaultdict
from dataclasses import dataclass, replace

from analysis.leaderboard.entrants import Entrant, Entries, Setting
from analysis.stats.cells import Difference
from cbmcore.store.record import ModelKind
from cbmcore.store.uncertainty import holm

LEAST_SEEDS = 4
PROBE_MARGIN = 0.01
"""How far a linear probe's accuracy on other copies of a task's images may be from that on the shipped ones."""
_ALL_RIGHT = 0.995


@dataclass(frozen=True, eq=False)
class Board:
    """The models of one task under one setting."""

    task: str
    setting: Setting
    entrants: list[Entrant]
    shipped: frozenset[str] = frozenset()
    """The models whose rows are the shipped ones."""

    def having(self, axis: str) -> list[Entrant]:
        if "bypass" in axis and self.concepts_give_the_class:
            return []
        return [entrant for entrant in self.entrants if axis in entrant.scores]

    @property
    def references(self) -> dict[str, float]:
        return _references(self.entrants)

    @property
    def concepts_give_the_class(self) -> bool:
        """Whether the true concepts determine the class. Bypass is then 0 whatever a model reads."""
        return self.references.get("concepts_accuracy", 0) >= _ALL_RIGHT

    @property
    def control(self) -> Entrant | None:
        return next((e for e in self.entrants if e.kind == ModelKind.CONTROL and e.scores), None)

    def leads(self, axis: str) -> dict[str, Difference]:
        """Return each model's lead on the control. It is bold if it stands after Holm's correction for all of them."""
        control = self.control
        if control is None:
            return {}
        others = [entrant for entrant in self.entrants if entrant is not control]
        paired = {entrant.model: Difference.paired(entrant.cell(axis), control.cell(axis)) for entrant in others}
        leads = {model: lead for model, lead in paired.items() if isinstance(lead, Difference)}
        stands = holm([1.0 if lead.p_value is None else lead.p_value for lead in leads.values()])
        return {model: replace(lead, bold=bold) for (model, lead), bold in zip(leads.items(), stands, strict=True)}

    @property
    def target(self) -> float | None:
        """The one accuracy that every model is asked to reach: the control's after four answers."""
        return self.control.curve[4] if self.control and len(self.control.curve) > 4 else None

    def questions_to_target(self, entrant: Entrant) -> int | None:
        """Return the fewest answers after which a model's mean accuracy is at the target, or None if it never is."""
        assert self.target is not None
        return next((k for k, accuracy in enumerate(entrant.curve) if accuracy >= self.target), None)


def _references(entrants: list[Entrant]) -> dict[str, float]:
    """Return the references of the first model that can be corrected. Another may have read other features."""
    return next((entrant.references for entrant in entrants if "area" in entrant.scores), {})


def boards(entries: Entries, shipped: Entries | None) -> tuple[list[Board], list[str]]:
    """Return the boards, and what a reader must be told. A model that the user ran replaces its shipped row."""
    alike: dict[tuple[str, Setting, str], list[Entrant]] = defaultdict(list)
    for entrant in entries.entrants:
        if entrant.setting:
            alike[entrant.task, entrant.setting, entrant.fingerprint].append(entrant)
    found = []
    notices = []
    for (task, setting, _), ran in alike.items():
        mismatch = _mismatch(task, setting, ran, shipped) if shipped else ""
        if mismatch:
            models = ", ".join(entrant.model for entrant in ran)
            notices.append(f"On {task}, the shipped results aren't set beside {models}: {mismatch}")
        theirs = shipped.entrants if shipped and not mismatch else []
        found.append(_board(task, setting, ran, theirs, [e for e in entries.entrants if not e.setting]))
        few = ", ".join(entrant.model for entrant in ran if len(entrant.scores["accuracy"].by_seed) < LEAST_SEEDS)
        if few:
            notices.append(f"On {task}, the protocol asks for {LEAST_SEEDS} seeds, and these have fewer: {few}.")
    return found, notices


def _board(task: str, setting: Setting, ran: list[Entrant], shipped: list[Entrant], absent: list[Entrant]) -> Board:
    rows = {entrant.model: entrant for entrant in ran}
    added = [entrant for entrant in shipped if entrant.task == task and entrant.model not in rows]
    for entrant in (*added, *absent):
        if entrant.task == task:
            rows.setdefault(entrant.model, entrant)
    return Board(task, setting, list(rows.values()), frozenset(entrant.model for entrant in added))


def other_protocol(protocol: str, shipped: Entries) -> str:
    """Say what to run, for results of another protocol than the shipped ones."""
    tasks = ", ".join(dict.fromkeys(entrant.task for entrant in shipped.entrants if entrant.setting))
    return (
        f"its protocol is {protocol}, not {shipped.protocol}. To compare them, run the same `cbmsweep run` command "
        f"again with this release, which has results for {tasks}."
    )


def _mismatch(task: str, setting: Setting, ran: list[Entrant], shipped: Entries) -> str:
    """Say why some rows can't stand beside the shipped ones, and what to do about it. Empty if they can."""
    settings = {entrant.task: entrant.setting for entrant in shipped.entrants if entrant.setting}
    if setting.protocol != shipped.protocol:
        return other_protocol(setting.protocol, shipped)
    if task not in settings:
        return "its task isn't a shipped one."
    clauses = setting.differences(settings[task])
    if clauses:
        return f"its {'; its '.join(clauses)}. To compare them, run `cbmsweep run benchmark` with the same flags."
    ours = ran[0].references.get("probe_accuracy")
    theirs = _references([entrant for entrant in shipped.entrants if entrant.task == task])["probe_accuracy"]
    if ours is None:
        return "it lacks the linear probe that `eval.predictions` adds, by which its data is matched."
    if abs(ours - theirs) > PROBE_MARGIN:
        return (
            f"a linear probe has {ours:.1%} on its inputs and {theirs:.1%} on the shipped ones, which is over "
            f"{100 * PROBE_MARGIN:g} point apart. To compare them, run `cbmsweep run benchmark` on your files."
        )
    return ""
