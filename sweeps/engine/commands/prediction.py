"""The `predict` command's input and output."""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cbmcore.base.errors import UserError
from cbmcore.data.decoding import ImageSearch
from cbmcore.exporting.predictor import ConceptReading, Prediction, Predictor, Sample
from cbmcore.store.output import Output
from sweeps.engine.commands.display import say, show_table

_TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".json", ".jsonl", ".gz")
_SHOWN, _IN_A_CELL = 10, 5

Row = dict[str, Any]
Answer = tuple[Row, Prediction | UserError]
"""What names a sample, and what became of it."""


@dataclass(frozen=True)
class Wanted:
    """The flags of `predict`."""

    corrections: dict[str, str]
    column: str | None = None
    out: Path | None = None
    as_json: bool = False
    all_concepts: bool = False
    overwrite: bool = False
    encoding: str = "utf-8-sig"


def predict(folder: Path, inputs: list[str], wanted: Wanted) -> int:
    """Returns the exit status: 1 if a sample couldn't be read."""
    output = Output(wanted.overwrite, [Path(given) for given in inputs if os.path.isfile(given)])
    if wanted.out:
        if wanted.out.suffix.lower() not in (".csv", ".parquet"):
            raise UserError(f"--out {wanted.out} must be a .csv or .parquet file.")
        output.check(wanted.out)
    model = Predictor(folder)
    model.predict_many([], wanted.corrections)
    rows, errors, seen = [], 0, 0
    for names, result in (answer for given in inputs for answer in _answers(model, given, wanted)):
        seen, errors = seen + 1, errors + isinstance(result, UserError)
        if wanted.out:
            rows.append(_row(names, result, wanted.all_concepts))
        elif wanted.as_json:
            print(json.dumps(_json_row(names, result)), flush=True)
        else:
            _show(names, result, wanted.all_concepts)
    if not seen:
        raise UserError(f"There are no images in {', '.join(inputs)}.")
    if wanted.out:
        output.write_file(wanted.out, _as_table(rows, wanted.out.suffix.lower()))
        say(f"Wrote {wanted.out}: {seen:,} rows." + (f" {errors:,} have an `error` and no answer." if errors else ""))
    return int(errors > 0)


def _answers(model: Predictor, given: str, wanted: Wanted) -> Iterator[Answer]:
    if given.lower().endswith(_TABLES):
        from cbmcore.exporting.cases import read_cases

        cases = read_cases(Path(given), model, wanted.column, wanted.encoding)
        for row, (_, result) in enumerate(model.predict_each(cases.pairs(wanted.corrections))):
            yield {"row": row + 1} | {name: cells[row] for name, cells in cases.carried.items()}, result
        return
    samples: list[Sample] = [given]
    if model.reads == "images" and os.path.isdir(given):
        samples = list((search := ImageSearch()).below(Path(given)))
        for note in search.notes():
            print(f"Note: {note}", file=sys.stderr)
    for sample, result in model.predict_many(samples, wanted.corrections):
        yield {"text" if model.reads == "text" else "image": str(sample)}, result


def _beside(names: Row, answer: Row) -> Row:
    """An input's column never loses its value to an answer of the same name."""
    return {f"input:{name}" if name in answer else name: value for name, value in names.items()} | answer


def _json_row(names: Row, result: Prediction | UserError) -> Row:
    if isinstance(result, UserError):
        return _beside(names, {"error": str(result)})
    return _beside(names, {"predicted" if name == "label" else name: value for name, value in asdict(result).items()})


def _row(names: Row, result: Prediction | UserError, all_concepts: bool) -> Row:
    answer: Row = dict.fromkeys(("predicted", "probability", "level", "because", "check_next", "error"))
    if isinstance(result, UserError):
        answer["error"] = str(result)
    else:
        reasons = [f"{c.name}={_text(c.value)} ({_contribution(c)})" for c in result.by_influence()[:_IN_A_CELL]]
        answer |= {"predicted": result.label, "probability": result.probability, "level": result.level}
        answer |= {"because": "; ".join(reasons), "check_next": "; ".join(result.check_next)}
        for concept in result.concepts if all_concepts else ():
            facts = {"value": concept.value, "confidence": concept.confidence, "contribution": concept.contribution}
            answer |= {f"{fact}:{concept.name}": value for fact, value in facts.items()}
    return _beside(names, answer)


def _as_table(rows: list[Row], suffix: str) -> bytes:
    import pandas as pd

    from analysis.render.formats import to_csv

    frame = pd.DataFrame(rows).astype({"level": "Int64"})
    return frame.to_parquet(index=False) if suffix == ".parquet" else to_csv(frame).encode()


def _show(names: Row, prediction: Prediction | UserError, all_concepts: bool) -> None:
    name = f"Row {names['row']}" if "row" in names else next(iter(names.values()))
    if isinstance(prediction, UserError):
        say(f"Skipped {name}: {prediction}" if "row" in names else f"Skipped {prediction}")
        return
    chance = "" if prediction.probability is None else f" ({prediction.probability:.1%})"
    say(f"{name}: {_text(prediction.label)}{chance}, from {prediction.level} concepts")
    concepts = prediction.by_influence()
    shown = [concept for place, concept in enumerate(concepts) if all_concepts or place < _SHOWN or concept.corrected]
    rows = []
    for concept in shown:
        confidence = "" if concept.confidence is None else f"{concept.confidence:.0%}"
        rows.append(
            (
                concept.name,
                _text(concept.value),
                "corrected" if concept.corrected else confidence,
                _contribution(concept),
            )
        )
    show_table(["concept", "value", "confidence", "contribution"], rows)
    if len(shown) < len(concepts):
        say(f"--all shows the other {len(concepts) - len(shown)} concepts.")
    say(
        f"Check next: {', '.join(prediction.check_next)}\n"
        if prediction.check_next
        else "Nothing more needs checking.\n"
    )


def _contribution(concept: ConceptReading) -> str:
    return "n/a" if concept.contribution is None else f"{concept.contribution:+.2f}"


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
