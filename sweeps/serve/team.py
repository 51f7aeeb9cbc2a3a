"""Who labels which sample, how far they are, and how well they agree."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations

from cbmcore.config.errors import UserError
from cbmcore.data.words import canonical, fold
from sweeps.serve.journal import UNNAMED_RATER, Journal, Sheet
from sweeps.serve.pile import Pile
from sweeps.serve.questions import LABEL, MOST_LETTERS, Questionnaire
from sweeps.serve.scoring import Scorer

HELD_SECONDS = 30 * 60
"""How long a sample stays with a person who has it open and does nothing."""


@dataclass
class Rater:
    """A person who labels, and their way through the pile."""

    name: str
    visited: list[str] = field(default_factory=list)
    place: str | None = None
    last_active: float = 0.0


@dataclass(frozen=True)
class Progress:
    """What the page's header shows to one person."""

    samples: int
    scored: int
    labelled: int
    """By anyone."""
    mine: int
    skipped: int
    """The samples that this person has passed, and nobody has labelled."""
    class_pairs: int
    """How often two people have given the same sample a class."""
    same_classes: int
    concept_pairs: int
    same_concepts: int


class Team:
    """Gives each person their own samples, the least sure first. The share `overlap` of them goes to two people."""

    def __init__(
        self, pile: Pile, journal: Journal, scorer: Scorer, questionnaire: Questionnaire, overlap: float
    ) -> None:
        self.added_classes: dict[str, None] = {}
        """The classes that people have given and the model lacks."""
        self._pile = pile
        self._journal = journal
        self._scorer = scorer
        self._questionnaire = questionnaire
        self._for_two = {key for key in pile.keys if int(key, 16) < overlap * 16 ** len(key)}
        self._raters: dict[str, Rater] = {}
        self._labelled_by: dict[str, set[str]] = {}
        self._tallies: dict[str, Counter[tuple[str, str]]] = {}
        self._totals: Counter[tuple[str, str]] = Counter()
        self._last_counted = 0
        for name in {name for by_rater in journal.sheets.values() for name in by_rater}:
            self._raters[fold(name)] = Rater(name)
        for name, key, opened in journal.visits():
            rater = self._raters.setdefault(fold(name), Rater(name))
            if key in pile:
                rater.visited.append(key)
            if key in pile and opened > rater.last_active:
                rater.place = key
                rater.last_active = opened
        self.count_new_answers()

    def rater(self, name: str) -> Rater:
        """Return the person of this name, in whatever letter case it was first typed."""
        name = " ".join(name.split())
        if not name or name.startswith("(") or len(name) > MOST_LETTERS or not name.isprintable():
            raise UserError(f"Give a name of 1 to {MOST_LETTERS} letters that doesn't start with a bracket.")
        rater = self._raters.setdefault(fold(name), Rater(name))
        rater.last_active = time.time()
        return rater

    def sheet(self, rater: Rater, key: str) -> Sheet:
        return self._journal.sheets.get(key, {}).get(rater.name, {})

    def move(self, rater: Rater, start: str | None, to: str) -> str | None:
        """Take a person from the sample `start` to another, and return its key, or None at the pile's end.

        `to` is `resume`, `next`, `back`, `unlabelled`, or the key of a sample that they have seen.
        """
        self.count_new_answers()
        visited = [key for key in rater.visited if key not in self._scorer.unreadable]
        position = visited.index(start) if start in visited else len(visited)
        if to == "resume":
            candidates = [rater.place] if rater.place in visited else []
        elif to == "next":
            candidates = visited[position + 1 :]
        elif to == "back":
            candidates = visited[max(position - 1, 0) :]
        elif to == "unlabelled":
            is_free = self._is_free_for(rater)
            candidates = [key for key in (*visited[position + 1 :], *visited[:position]) if is_free(key)]
        elif to in visited:
            candidates = [to]
        else:
            raise UserError("You haven't opened that sample.")
        rater.place = candidates[0] if candidates else self._new_sample(rater)
        if rater.place:
            self._journal.add_visit(rater.name, rater.place)
            if rater.place not in visited:
                rater.visited.append(rater.place)
        return rater.place

    def _new_sample(self, rater: Rater) -> str | None:
        passed = {*rater.visited, *self._scorer.unreadable.copy()}
        is_free = self._is_free_for(rater)
        return next((key for key in self._scorer.least_sure_first() if key not in passed and is_free(key)), None)

    def _is_free_for(self, rater: Rater) -> Callable[[str], bool]:
        """Return a test of whether a sample still needs this person, given who has labelled it or has it open."""
        holders: dict[str | None, set[str]] = {}
        for other in self._raters.values():
            if other is not rater and time.time() - other.last_active < HELD_SECONDS:
                holders.setdefault(other.place, set()).add(other.name)

        def is_free(key: str) -> bool:
            people = self._labelled_by.get(key, set())
            if key in holders:
                people = people | holders[key]
            return rater.name not in people and len(people) < (2 if key in self._for_two else 1)

        return is_free

    def progress(self, rater: Rater) -> Progress:
        self.count_new_answers()
        passed = (key for key in rater.visited if key != rater.place and key not in self._scorer.unreadable)
        return Progress(
            samples=len(self._pile.keys) - len(self._scorer.unreadable),
            scored=len(self._scorer.encoded),
            labelled=self._totals["samples", "labelled"],
            mine=self._totals["labelled by", rater.name],
            skipped=sum(not self._labelled_by.get(key) for key in passed),
            class_pairs=self._totals["classes", "compared"],
            same_classes=self._totals["classes", "same"],
            concept_pairs=self._totals["concepts", "compared"],
            same_concepts=self._totals["concepts", "same"],
        )

    def count_new_answers(self) -> None:
        """Bring the counts up to date with the journal, by counting again the samples that have changed."""
        for key in self._journal.samples_answered_since(self._last_counted):
            by_rater = self._journal.sheets[key]
            classes = (sheet[LABEL] for sheet in by_rater.values() if sheet.get(LABEL))
            self.added_classes |= {name: None for name in classes if not self._questionnaire.target.understands(name)}
            if key in self._pile:
                people = {name: sheet for name, sheet in by_rater.items() if _is_a_person(name)}
                self._labelled_by[key] = self._who_has_labelled(key, people)
                self._totals.subtract(self._tallies.get(key, {}))
                self._tallies[key] = self._tally(self._labelled_by[key], people)
                self._totals.update(self._tallies[key])
        self._last_counted = self._journal.last_answer

    def _who_has_labelled(self, key: str, people: dict[str, Sheet]) -> set[str]:
        """Return who has given a class. Where the table came with one, any answer counts."""
        has_own_class = any(LABEL in sheet for sheet in self._pile.own_sheets(key).values())
        return {name for name, sheet in people.items() if sheet.get(LABEL) or (sheet and has_own_class)}

    def _tally(self, labelled_by: set[str], people: dict[str, Sheet]) -> Counter[tuple[str, str]]:
        tally = Counter(("labelled by", name) for name in labelled_by)
        tally["samples", "labelled"] = int(bool(labelled_by))
        for first, second in combinations(people.values(), 2):
            for column in first.keys() & second.keys() & self._questionnaire.by_column.keys():
                is_number = self._questionnaire.by_column[column].variable.kind == "continuous"
                if first[column] and second[column] and not is_number:
                    kind = "classes" if column == LABEL else "concepts"
                    tally[kind, "compared"] += 1
                    tally[kind, "same"] += _leaning(first[column]) == _leaning(second[column])
        return tally


def _is_a_person(name: str) -> bool:
    return name == UNNAMED_RATER or not name.startswith("(")


def _leaning(answer: str) -> str:
    return canonical(answer).removeprefix("probably ")
