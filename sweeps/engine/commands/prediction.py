"""The `predict` command's input and output."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from PIL import Image

from cbmcore.base.errors import UserError
from cbmcore.exporting.predictor import Prediction, Predictor
from sweeps.engine.commands.display import say, show_table


def predict_files(model: Path, paths: list[Path], corrections: dict[str, str], as_json: bool) -> int:
    """Returns the exit status: 1 if an image couldn't be read."""
    status = seen = 0
    for path, result in Predictor(model).predict_many(_images(paths), corrections):
        seen += 1
        if isinstance(result, UserError):
            status = 1
        if as_json:
            fields = {"error": str(result)} if isinstance(result, UserError) else asdict(result)
            print(json.dumps({"image": str(path)} | fields), flush=True)
        elif isinstance(result, UserError):
            say(f"Skipped {result}")
        else:
            _show(str(path), result)
    if not seen:
        raise UserError(f"There are no images in {', '.join(map(str, paths))}.")
    return status


def _images(paths: list[Path]) -> Iterator[Path]:
    suffixes = Image.registered_extensions()
    for path in paths:
        if path.is_dir():
            inside = (p for p in sorted(path.iterdir()) if not p.name.startswith("."))
            yield from _images([p for p in inside if p.is_dir() or p.suffix.lower() in suffixes])
        else:
            yield path


def _show(name: str, prediction: Prediction) -> None:
    chance = "" if prediction.probability is None else f" ({prediction.probability:.1%})"
    say(f"{name}: {_text(prediction.label)}{chance}, from {prediction.level} concepts")
    rows = []
    for concept in prediction.concepts:
        confidence = "" if concept.confidence is None else f"{concept.confidence:.0%}"
        contribution = "n/a" if concept.contribution is None else f"{concept.contribution:+.2f}"
        rows.append(
            (concept.name, _text(concept.value), "corrected" if concept.corrected else confidence, contribution)
        )
    show_table(["concept", "value", "confidence", "contribution"], rows)
    if prediction.check_next:
        say(f"Check next: {', '.join(prediction.check_next)}\n")
    else:
        say("Nothing more needs checking.\n")


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
