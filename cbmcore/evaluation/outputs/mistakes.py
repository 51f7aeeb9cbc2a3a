"""The part `mistakes`: a few wrong test samples, the concepts that the model got wrong, and what mends each."""

import io
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cbmcore.data.dataset import Variable
from cbmcore.data.images.inputs import ImageArray, ImageFiles, open_image
from cbmcore.data.inputs import Inputs, SeveralInputs
from cbmcore.data.texts.inputs import Texts
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Part
from cbmcore.evaluation.policies.situation import Situation
from cbmcore.runtime.arrays import Array
from cbmcore.store.rows import Rows
from cbmcore.training.observed import Observed

_SHOWN = 4
_MOST_CORRECTIONS = 5
_SIDE = 128
_LETTERS = 400


@dataclass(frozen=True)
class WrongConcept:
    """A concept that the model got wrong on one sample."""

    concept: str
    predicted: str
    truth: str


@torch.no_grad()
def _mistakes(seen: Observed, _: Context) -> Iterator[Rows]:
    """Pick a few wrong test samples from one fixed shuffle, so that models which share a mistake tend to show it."""
    predicted = seen.decided().argmax(1)
    shuffled = torch.randperm(len(seen), generator=torch.Generator().manual_seed(0)).to(predicted.device)
    chosen = shuffled[(predicted != seen.truth.target)[shuffled]][:_SHOWN]
    if not len(chosen):
        return
    seen = seen.take(chosen)
    names = seen.dataset.target.values
    columns: dict[str, list[object]] = {
        "sample": seen.rows.tolist(),
        "target": [names[label] for label in seen.truth.target.tolist()],
        "predicted": [names[label] for label in predicted[chosen].tolist()],
    }
    if not seen.model.no_concepts:
        truth = seen.dataset.concept_values[seen.rows][:, seen.order]
        predicted_values = seen.model.columns.decode(seen.probabilities).cpu().numpy()
        columns["wrong"] = [
            _wrong_concepts(seen.model.problem.concepts, *pair) for pair in zip(predicted_values, truth, strict=True)
        ]
        columns["mended_by"] = [_fixing_corrections(seen, i, truth[i]) for i in range(len(seen))]
    if seen.dataset.row_numbers is not None:
        columns["line"] = seen.dataset.row_numbers[seen.rows].tolist()
    if seen.dataset.is_public:  # The user's own images and texts stay out of the store.
        columns |= previews(seen.dataset.inputs, seen.rows)
    yield Rows("mistakes", {"split": seen.split} | columns)


def _wrong_concepts(concepts: tuple[Variable, ...], predicted_values: Array, truth: Array) -> str:
    wrong = []
    for concept, predicted, true in zip(concepts, predicted_values, truth, strict=True):
        if concept.kind != "continuous" and not np.isnan(true) and predicted != true:
            words = concept.values or ("no", "yes")
            wrong.append(asdict(WrongConcept(concept.name, words[int(predicted)], words[int(true)])))
    return json.dumps(wrong)


def _fixing_corrections(seen: Observed, row: int, truth: Array) -> str:
    """Return as JSON the concepts whose correction fixes the class, chosen greedily; or `"all"`, or null if none do."""
    device = seen.state.device
    count = len(truth)
    target = int(seen.truth.target[row])
    answers = torch.from_numpy(truth).to(device)
    units = torch.arange(count, device=device)
    state = seen.state[row].expand(count, -1)
    values = torch.full_like(answers, torch.nan)
    chosen = []
    for _ in range(min(_MOST_CORRECTIONS, count)):
        tried = torch.where(units[:, None] == units, answers, values)  # [K, K] each row adds one concept.
        output = _decided(seen, state, tried)
        merit = (output.argmax(1) == target) + output.softmax(1)[:, target]
        best = int(merit.masked_fill(~values.isnan() | answers.isnan(), -1).argmax())
        values = tried[best]
        chosen.append(seen.model.problem.concepts[best].name)
        if output[best].argmax() == target:
            return json.dumps(chosen)
    return json.dumps("all" if _decided(seen, state[:1], answers[None]).argmax() == target else None)


def _decided(seen: Observed, state: Tensor, answers: Tensor) -> Tensor:
    units = torch.arange(answers.shape[1], device=answers.device)
    output = Situation(seen.model, state, answers, units, torch.Generator()).output()
    return seen.decisive(output, share=(~answers.isnan()).double().mean(1))


def previews(inputs: Inputs, rows: Array) -> dict[str, list[object]]:
    """Return the columns `text` and `image` for some samples: a short text or a file's name, and a small JPEG."""
    if isinstance(inputs, SeveralInputs):  # Each case is shown by the first of its inputs that has a preview.
        cases = [[p.given for p in inputs.take(np.array([row])).parts if len(p.given)] for row in rows]
        shown = [previews(given[0], np.arange(1)) for given in cases]
        return {column: [case.get(column, [None])[0] for case in shown] for column in ("text", "image")}
    if isinstance(inputs, Texts):
        return {"text": [f"{text[:_LETTERS]}…" if len(text) > _LETTERS else text for text in inputs.values[rows]]}
    if isinstance(inputs, ImageFiles):
        files = inputs.take(rows)
        return {
            "text": list(map(str, files.names)),
            "image": [_jpeg(open_image(sample, files.decoding)) for sample in files.samples()],
        }
    if isinstance(inputs, ImageArray):
        pixels = [next(iter(inputs.read(inputs.rows[[row]])))[0] for row in rows]
        return {"image": [_jpeg(Image.fromarray(array)) for array in pixels]}
    return {}


def _jpeg(image: Image.Image) -> bytes:
    image.thumbnail((_SIDE, _SIDE))
    image.info.clear()  # A comment would be saved with it.
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


MISTAKES = Part("mistakes", _mistakes, needs=(Need.CLASSES,), stores_names=True)
