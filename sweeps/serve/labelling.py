"""Opening all that `serve --data` needs: the pile, its journal, the table of labels, and the team."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cbmcore.config.errors import UserError
from cbmcore.exporting.predictor import Predictor
from cbmcore.store.output import Output, is_ours
from sweeps.engine.display import say
from sweeps.serve.journal import Journal
from sweeps.serve.label_table import LabelTable
from sweeps.serve.pile import Pile, read_samples
from sweeps.serve.questions import Questionnaire
from sweeps.serve.scoring import Scorer
from sweeps.serve.team import Team


@dataclass(frozen=True)
class LabellingOptions:
    """The flags of `serve` that say what is labelled, and how."""

    data: Path
    labels: Path
    overlap: float = 0.1
    column: str | None = None
    encoding: str = "utf-8-sig"
    overwrite: bool = False


@dataclass(frozen=True)
class Labelling:
    """A pile that people are labelling."""

    pile: Pile
    journal: Journal
    table: LabelTable
    scorer: Scorer
    team: Team

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Score the pile and write the table in the background. The table has every answer when this ends."""
        self.scorer.start()
        writing = asyncio.create_task(self.table.keep_up_to_date())
        try:
            yield
        finally:
            writing.cancel()
            await asyncio.gather(writing, return_exceptions=True)
            await self.table.write()
            self.scorer.stop()
            if self.table.problem:
                say(self.table.problem)


@contextmanager
def open_labelling(model: Predictor, options: LabellingOptions) -> Iterator[Labelling]:
    _check_labels(options)
    labels = options.labels.absolute()
    questionnaire = Questionnaire(model)
    cases = read_samples(model, options.data, options.column, options.encoding)
    with closing(Journal(labels)) as journal:
        pile = Pile(model, questionnaire, cases, labels.parent)
        scorer = Scorer(model, pile)
        for note in pile.notes:
            say(f"Note: {note}")
        table = LabelTable(labels, model, questionnaire, pile, journal)
        yield Labelling(pile, journal, table, scorer, Team(pile, journal, scorer, questionnaire, options.overlap))


def _check_labels(options: LabellingOptions) -> None:
    labels = options.labels
    if labels.suffix.lower() != ".csv":
        raise UserError(f"--labels {labels} must name a .csv file.")
    Output(overwrite=True, inputs=[options.data] if options.data.is_file() else []).check(labels)
    if labels.exists() and not (options.overwrite or Journal.exists(labels) or is_ours(labels)):
        raise UserError(
            f"{labels} has no journal beside it, and cbmsweep didn't write it, or it has changed since. Give another "
            "--labels. Or add --overwrite, which keeps its rows and writes them in the page's own layout."
        )
