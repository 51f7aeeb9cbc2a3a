"""The `predict` command's input and output."""

import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import tee
from pathlib import Path
from typing import Any

from cbmcore.config.errors import UserError, some
from cbmcore.data.images.decoding import ImageSearch
from cbmcore.exporting.exporter import files_of_export
from cbmcore.exporting.maps import NO_CLEAR_PLACE, ConceptMap
from cbmcore.exporting.prediction import ConceptReading, Prediction, shown
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import Sample
from cbmcore.exporting.trust_record import out_of_reach
from cbmcore.store.output import Output
from sweeps.engine.display import say, show_table

_TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".json", ".jsonl", ".gz")
_FILE_NAME = r"\w\.[A-Za-z]\w{0,7}$|^\S*[/\\]\S*$"
_SHOWN = 10
_IN_A_CELL = 5
_UNFAMILIAR = "unfamiliar"

Row = dict[str, Any]
Answer = tuple[Row, Prediction | UserError]
"""What names a sample, and what became of it."""


@dataclass(frozen=True)
class PredictOptions:
    """The flags of `predict`."""

    corrections: dict[str, str]
    column: str | None = None
    out: Path | None = None
    as_json: bool = False
    all_concepts: bool = False
    overwrite: bool = False
    encoding: str = "utf-8-sig"
    probabilities: bool = False
    maps: Path | None = None


def predict(folder: Path, inputs: list[str], options: PredictOptions) -> int:
    """Returns the exit status: 1 if a sample couldn't be read."""
    output = Output(
        options.overwrite, [*(Path(given) for given in inputs if os.path.isfile(given)), *files_of_export(folder)]
    )
    if options.out:
        if options.out.suffix.lower() not in (".csv", ".parquet"):
            raise UserError(f"--out {options.out} must be a .csv or .parquet file.")
        output.check(options.out)
    model = _with_its_warnings(folder)
    model.predict_many([], options.corrections)
    notice = out_of_reach(model.description["answers"])
    if notice:
        print(f"Note: {notice}", file=sys.stderr)
    rows = []
    errors = 0
    seen = 0
    cut = 0
    for names, result in (answer for given in inputs for answer in _answers(model, given, options)):
        seen = seen + 1
        errors = errors + isinstance(result, UserError)
        cut += isinstance(result, Prediction) and result.is_cut
        if options.out:
            rows.append(_row(names, result, options, model))
        elif options.as_json:
            print(json.dumps(_json_row(names, result, options)), flush=True)
        else:
            _show(names, result, options, model)
    if not seen:
        raise UserError(f"There are no images in {', '.join(inputs)}.")
    if cut:
        print(f"Note: {cut:,} of {seen:,} texts are too long for the encoder, and are cut.", file=sys.stderr)
    if options.out:
        output.write_file(options.out, _as_table(rows, options.out.suffix.lower(), inputs, model))
        say(f"Wrote {options.out}: {seen:,} rows." + (f" {errors:,} have an `error` and no answer." if errors else ""))
    return int(errors > 0)


def explain(folder: Path, inputs: list[str], options: PredictOptions) -> None:
    model = _with_its_warnings(folder)
    cases = [case for given in inputs for case in _cases(model, given, options)]
    if len(cases) != 1 or options.out:
        raise UserError(f"--explain takes one input and no --out, and this has {len(cases):,} input(s).")
    ((names, sample, corrections),) = cases
    if isinstance(sample, UserError):
        raise sample
    found = model.explain(sample, corrections)
    sides = {"For": found.supporting, "Against": found.opposing}
    if not options.all_concepts:
        sides = {side: concepts[:_IN_A_CELL] for side, concepts in sides.items()}
    maps = []
    if options.maps and not found.prediction.unfamiliar:
        listed = [concept.name for concepts in sides.values() for concept in concepts if not concept.corrected]
        maps = _write_maps(model.maps(sample, listed or None), options.maps, options.overwrite)
    if options.as_json:
        print(json.dumps(_beside(names, asdict(found) | ({"maps": maps} if options.maps else {}))))
        return
    say(_headline(names, found.prediction))
    if found.prediction.unfamiliar:
        return
    threshold = found.prediction.threshold
    if threshold:
        say(f"{threshold} This one has {found.prediction.probabilities[threshold.positive]:.1%}.")
    if not any(sides.values()):
        say("This model doesn't say which concepts speak for its answer.")
    for side, concepts in sides.items() if any(sides.values()) else ():
        say(f"{side}: {'; '.join(map(_reason, concepts)) or 'no concept'}")
    for entry in maps:
        view = f" in {entry['view']}" if entry["view"] else ""
        say(f"Where it sees {entry['concept']}{view}: {entry['file'] or NO_CLEAR_PLACE}")
    for name, value in found.correction.items():
        chance = found.then.probabilities.get(str(found.prediction.label))
        after = "" if chance is None else f", and {shown(found.prediction.label)} would have {chance:.1%}"
        say(f"The correction that would change most: {name}={shown(value)}.")
        say(f"It would then answer {shown(found.then.label)}{after}.")


def _write_maps(maps: list[ConceptMap], folder: Path, overwrite: bool) -> list[Row]:
    """Write a picture of each map that passes its test, in place of an earlier sample's. Return a row for each."""
    files = {}
    rows = []
    for number, found in enumerate(maps, 1):
        words = re.sub(r"[\W_]+", "-", f"{found.concept} {found.view}").strip("-")
        name = f"map-{number}-{words[:60]}.png"
        if found.heat is not None:
            files[name] = found.png()
        file = str(folder / name) if name in files else None
        rows.append({"concept": found.concept, "view": found.view, "deletion": found.deletion, "file": file})
    Output(overwrite).write_folder(folder, files, stale=[path.name for path in folder.glob("map-*.png")])
    return rows


def _with_its_warnings(folder: Path) -> Predictor:
    model = Predictor(folder)
    for warning in model.description["warnings"]:
        print(f"Warning: {warning}", file=sys.stderr)
    return model


def _cases(
    model: Predictor, given: str, options: PredictOptions
) -> Iterator[tuple[Row, Sample | UserError, dict[str, str]]]:
    """What names each sample of one argument, the sample, and its corrections."""
    if given.lower().endswith(_TABLES):
        from cbmcore.exporting.cases import read_cases

        cases = read_cases(Path(given), model, options.column, options.encoding)
        for row, (sample, corrections) in enumerate(cases.pairs(options.corrections)):
            yield {"row": row + 1} | {name: cells[row] for name, cells in cases.carried.items()}, sample, corrections
        return
    if model.reads == "several":
        names = some(part.name for part in model.preparer.parts)
        raise UserError(f"This model reads several inputs, so give it a table with the columns for {names}.")
    if model.reads != "images" and (os.path.exists(given) or re.search(_FILE_NAME, given)):
        as_text = " If it is a text, end it with a space, or put it in a .txt file." if model.reads == "text" else ""
        raise UserError(f"{given} looks like a file's name, but of no table ({', '.join(_TABLES)}).{as_text}")
    samples: list[Sample] = [given]
    if model.reads == "images" and os.path.isdir(given):
        search = ImageSearch()
        samples = list(search.below(Path(given)))
        for note in search.notes():
            print(f"Note: {note}", file=sys.stderr)
    for sample in samples:
        yield {"text" if model.reads == "text" else "image": str(sample)}, sample, options.corrections


def _answers(model: Predictor, given: str, options: PredictOptions) -> Iterator[Answer]:
    named, cases = tee(_cases(model, given, options))
    results = model.predict_each((sample, said) for _, sample, said in cases if not isinstance(sample, UserError))
    return ((names, sample if isinstance(sample, UserError) else next(results)[1]) for names, sample, _ in named)


def _beside(names: Row, answer: Row) -> Row:
    """Join an input's columns and the answer's. An input's column never loses its value to one of the same name."""
    return {f"input:{name}" if name in answer else name: value for name, value in names.items()} | answer


def _json_row(names: Row, result: Prediction | UserError, options: PredictOptions) -> Row:
    if isinstance(result, UserError):
        return _beside(names, {"error": str(result)})
    left_out = ["label", "guess"] if options.probabilities else ["label", "guess", "probabilities"]
    facts = {name: value for name, value in asdict(result).items() if name not in left_out}
    return _beside(names, {"predicted": _predicted(result)} | facts)


def _predicted(prediction: Prediction) -> str | float | None:
    """Return the cell `predicted`. An unfamiliar sample gets that word, unless the column holds numbers."""
    return _UNFAMILIAR if prediction.unfamiliar and isinstance(prediction.guess, str) else prediction.label


def _reason(concept: ConceptReading) -> str:
    return f"{concept.name}={shown(concept.value)} ({_contribution(concept)}{_if_not_learnt(concept)})"


def _if_not_learnt(concept: ConceptReading) -> str:
    return "" if concept.is_learnt or concept.corrected else ", not learnt"


def _row(names: Row, result: Prediction | UserError, options: PredictOptions, model: Predictor) -> Row:
    answer: Row = dict.fromkeys(("predicted", "probability", "level", "because", "check_next", "error", _UNFAMILIAR))
    if any(part.reads == "text" for part in model.preparer.parts):
        answer["is_cut"] = None if isinstance(result, UserError) else result.is_cut
    if isinstance(result, UserError):
        return _beside(names, answer | {"error": str(result)})
    answer |= {"predicted": _predicted(result), "probability": result.probability, "level": result.level}
    answer |= {"check_next": "; ".join(result.check_next), _UNFAMILIAR: result.unfamiliar}
    answer["because"] = "" if result.unfamiliar else "; ".join(map(_reason, result.by_influence()[:_IN_A_CELL]))
    if options.probabilities:
        answer |= {f"probability:{name}": chance for name, chance in result.probabilities.items()}
    for concept in result.concepts if options.all_concepts else ():
        facts = {"value": concept.value, "confidence": concept.confidence, "contribution": concept.contribution}
        answer |= {f"{fact}:{concept.name}": value for fact, value in facts.items()}
    return _beside(names, answer)


def _as_table(rows: list[Row], suffix: str, inputs: list[str], model: Predictor) -> bytes:
    import pandas as pd

    from analysis.render.formats import to_csv
    from cbmcore.exporting.typed_table import are_numbers, as_parquet

    frame = pd.DataFrame(rows).astype({"level": "Int64"})
    if suffix == ".csv":
        return to_csv(frame).encode()
    classes = model.deployed.blueprint.target.values
    if classes and are_numbers(classes):
        frame["predicted"] = frame["predicted"].where(frame["predicted"] != _UNFAMILIAR)
    sources = [Path(given) for given in inputs if given.lower().endswith(".parquet")]
    return as_parquet(frame, sources, as_text=[] if are_numbers(classes) else ["predicted"])


def _name(names: Row) -> str:
    return f"Row {names['row']}" if "row" in names else next(iter(names.values()))


def _headline(names: Row, prediction: Prediction) -> str:
    if prediction.unfamiliar:
        return f"{_name(names)}: {_UNFAMILIAR}. It is unlike the training data, so the model gives no answer."
    chance = "" if prediction.probability is None else f" ({prediction.probability:.1%})"
    cut = ". The text was cut" if prediction.is_cut else ""
    return f"{_name(names)}: {shown(prediction.label)}{chance}, from {prediction.level} concepts{cut}"


def _show(names: Row, prediction: Prediction | UserError, options: PredictOptions, model: Predictor) -> None:
    if isinstance(prediction, UserError):
        say(f"Skipped {_name(names)}: {prediction}" if "row" in names else f"Skipped {prediction}")
        return
    say(_headline(names, prediction))
    if prediction.unfamiliar:
        return
    if prediction.threshold:
        say(str(prediction.threshold))
    if options.probabilities:
        ranked = sorted(prediction.probabilities.items(), key=lambda item: -item[1])
        show_table(["class", "probability"], [(name, f"{chance:.1%}") for name, chance in ranked])
    concepts = prediction.by_influence()
    listed = [
        concept for place, concept in enumerate(concepts) if options.all_concepts or place < _SHOWN or concept.corrected
    ]
    rows = []
    for concept in listed:
        confidence = "" if concept.confidence is None else f"{concept.confidence:.0%}"
        confidence = (confidence + _if_not_learnt(concept)).removeprefix(", ")
        rows.append(
            (
                concept.name,
                shown(concept.value),
                "corrected" if concept.corrected else confidence,
                _contribution(concept),
            )
        )
    show_table(["concept", "value", "confidence", "contribution"], rows)
    if len(listed) < len(concepts):
        say(f"--all shows the other {len(concepts) - len(listed)} concepts.")
    say("" if model.no_corrections else f"{_advice(prediction, model)}\n")


def _advice(prediction: Prediction, model: Predictor) -> str:
    if prediction.unfamiliar:
        return "It has no questions on an unfamiliar input."
    if prediction.check_next:
        return f"Check next: {', '.join(prediction.check_next)}"
    if model.description["answers"] and not prediction.is_sure:
        return "It isn't sure enough, and no question is left that would help."
    return "Nothing more needs checking."


def _contribution(concept: ConceptReading) -> str:
    return "n/a" if concept.contribution is None else f"{concept.contribution:+.2f}"
