"""An export's model card. It follows the items of TRIPOD+AI (Collins et al., 2024) whose facts a run knows."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from cbmcore.built_in import MODELS
from cbmcore.config.errors import some
from cbmcore.data.dataset import SPLITS
from cbmcore.data.images.preprocessing import Preprocessing
from cbmcore.exporting.figures import SCORE_TITLES, Figure, stored_figures
from cbmcore.exporting.trust_record import trust_sentences
from cbmcore.models.encoders.joined_encoders import PRESENT, input_key

Description = dict[str, Any]
_LOADING = """\
## How to load it

```python
import cbmcore

model = cbmcore.Predictor("THIS_FOLDER")
print(model.predict(SAMPLE))
```

`cbmsweep predict`, `cbmsweep score` and `cbmsweep serve` take this folder too. None of them needs a network."""


def _escaped(value: object) -> str:
    """Escape a user's text, so that Markdown leaves it as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", " ".join(str(value).split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def model_card(description: Description, doubts: bool, has_onnx: bool) -> str:
    title = f"# A {_escaped(description['model']['model.name'])} model of {_escaped(description['target']['name'])}"
    paragraphs = [title, *(f"**Warning.** {_escaped(warning)}" for warning in description["warnings"])]
    for section in (_purpose, _model, _data, _decisions, _scores, _subgroups):
        paragraphs += section(description)
    paragraphs += [*_limits(description, doubts), _LOADING, *(_onnx(description) if has_onnx else [])]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _purpose(description: Description) -> list[str]:
    lines = []
    for key, title in (("intended_use", "Intended use"), ("population", "Population")):
        given = description["reading"].get(key)
        lines.append(
            f"- {title}: " + (_escaped(given) if given else f"not stated. Give `{key}` in the data's description.")
        )
    return ["## Purpose", "\n".join(lines)]


def _model(description: Description) -> list[str]:
    target = description["target"]
    concepts = description["concepts"]
    backbone = description["backbone"]
    inputs = " and ".join(map(_input_in_words, description.get("parts") or [description]))
    classes = f"one of {len(target['values'])} classes ({_escaped(some(target['values'], 10))})"
    only_asks = MODELS[description["model"]["model.name"]].no_concepts and description["answers"]
    sentences = [
        f"It reads {inputs}, {'asks about' if only_asks else 'predicts'} {len(concepts)} concept(s) "
        f"({_escaped(some([concept['name'] for concept in concepts], 10))}), and answers with "
        f"{classes if target['values'] else 'a number'}."
    ]
    if description["side_inputs"]:
        sentences.append("They are CLIP phrases, which can't be corrected.")
    else:
        sentences += trust_sentences(description["answers"])
    if description["not_learnt"]:
        sentences.append(f"On validation, it hadn't learnt to predict {_escaped(some(description['not_learnt'], 20))}.")
    if description["preprocessing"] or description["encoder"] or description.get("parts"):
        training = "stayed frozen" if backbone["backbone.frozen"] else "was trained with it"
        sentences.append(f"Its encoder is {_escaped(backbone['backbone.name'])}, which {training}.")
    date = description["provenance"].get("finished")
    if date:
        sentences.append(f"It was trained on {date[:10]}. `model.json` has every setting.")
    return ["## Model", " ".join(sentences)]


def _data(description: Description) -> list[str]:
    provenance = description["provenance"]
    sizes = description["split_sizes"]
    paragraphs = [
        "## Data",
        f"It was trained on the dataset {_escaped(provenance['config']['data.name'])}, with the fingerprint "
        f"{provenance['data_fingerprint']}. {_escaped(' '.join(provenance['data_notes']))}".strip(),
    ]
    if not sizes:
        return paragraphs
    columns = {"Split": list(SPLITS), "Samples": [f"{sum(counts):,}" for counts in sizes["classes"]]}
    if sizes["subjects"]:
        columns["Subjects"] = [f"{count:,}" for count in sizes["subjects"]]
    classes = description["target"]["values"]
    for place, name in enumerate(classes if len(classes) <= 10 else ()):
        columns[f"“{_escaped(name)}”"] = [f"{c[place]:,} ({c[place] / sum(c):.1%})" for c in sizes["classes"]]
    return [*paragraphs, _table(list(columns), zip(*columns.values(), strict=True))]


def _decisions(description: Description) -> list[str]:
    point = description["operating_point"]
    if point:
        threshold = point["heads"][str(len(description["concepts"]))]["threshold"]
        risk = 50 + 50 * math.tanh(threshold / 2)
        wanted = description["provenance"]["config"].get("data.sensitivity")
        aim = f"a sensitivity of {100 * wanted:g}%" if wanted else "the best balanced accuracy"
        return [
            "## Decision rule",
            f"It answers “{_escaped(point['positive'])}” if that risk exceeds {risk:.3g}%. "
            f"The threshold was set on validation for {aim}, and the risks were calibrated there. They are true only "
            "where the class is as common as it was there.",
        ]
    if description["calibration"]:
        return [
            "## Decision rule",
            "It answers the head's best class. Its probabilities were calibrated on validation.",
        ]
    return []


def _scores(description: Description) -> list[str]:
    figures = stored_figures(description)
    if not figures:
        return []
    samples = description["test_scores"].get("samples", 0)
    ideal = " True risks have a calibration slope of 1, and an intercept of 0." if "brier" in figures else ""
    return [
        "## Scores",
        f"On {samples:,.0f} test samples, for this one run. Brackets hold 95% intervals.{ideal}",
        _table(["Score", "Value"], ((SCORE_TITLES[name], figure.text(name)) for name, figure in figures.items())),
    ]


def _subgroups(description: Description) -> list[str]:
    rows = [
        (
            _escaped(column),
            _escaped(value),
            SCORE_TITLES.get(metric, "RMSE"),
            f"{samples:,}",
            Figure(*figure).text(metric),
        )
        for column, value, metric, samples, figure in description["test_subgroups"]
        if figure
    ]
    return ["## Subgroups", _table(["Column", "Value", "Score", "Samples", "Result"], rows)] if rows else []


def _limits(description: Description, doubts: bool) -> list[str]:
    limits = ["The scores hold for data like its test split. Check it on your own with `cbmsweep score`."]
    if doubts:
        limits.append(
            "It calls an input unfamiliar if that is far from its training data. A near one can still fool it."
        )
        limits.append(
            "It holds no sample, only a hash of each input and subject. Whoever has one can tell whether it was "
            "trained on."
        )
    else:
        limits.append(
            "It can't tell an unfamiliar input. Run its study again, which retrains nothing, and export anew."
        )
    return ["## Limits", "\n".join(f"- {limit}" for limit in limits)]


def _input_in_words(part: Description) -> str:
    if not part["preprocessing"] and not part["encoder"]:
        return "a row of features"
    kind = "an image" if part["preprocessing"] else "a text"
    return f"{kind} “{_escaped(part['name'])}”" if part.get("name") else kind


def _onnx_input(part: Description) -> str:
    encoder = part["encoder"]
    if part["preprocessing"]:
        return _pixels(Preprocessing.from_json(part["preprocessing"]))
    if encoder:
        prompt = f", after the prompt “{_escaped(encoder['prompt'])}”" if encoder.get("prompt") else ""
        return f"int32 [batch, {encoder['max_tokens']}]: the ids of tokenizer.json{prompt}, cut or padded with -1"
    return f"float [batch, {part['vector_size']}], in the order of `input_names` in model.json"


def _onnx(description: Description) -> list[str]:
    parts = description.get("parts")
    inputs = f"- `input`: {_onnx_input(description)}."
    if parts:
        lines = (f"- `{input_key(i)}`, {_input_in_words(part)}: {_onnx_input(part)}.\n" for i, part in enumerate(parts))
        inputs = f"{''.join(lines)}- `{PRESENT}`: bool [batch, {len(parts)}], false for an input that a case lacks."
    return [
        "## model.onnx",
        f"{inputs} `Predictor.prepare` gives the same.\n"
        "- `corrections`: float [batch, concepts], with NaN where there is none. A category is its index.\n"
        "  They count as a person's answers do in `Predictor.predict`.\n"
        "- `concepts`: a probability for each binary concept and each category, and a value for each number.\n"
        "- `classes`: calibrated probabilities in the order of `target` in model.json, or the number.\n"
        "- `answer`: the index of the class that it answers, or -1 for an input that is unfamiliar or holds no number.",
    ]


def _pixels(preprocessing: Preprocessing) -> str:
    height, width = preprocessing.stored
    resized_height, resized_width = preprocessing.resized
    shape = f"{resized_height} high and {resized_width} wide"
    border = [round(255 * v) for v in preprocessing.mean]
    fits = {
        "stretch": f"Resize all of it to {shape}",
        "pad": f"Resize it in proportion to fit within {shape}, and centre it on the colour {border}",
        "crop": f"Resize it in proportion to cover {shape}, and take the centre",
    }
    window = preprocessing.decoding.window
    deep = f" Map deep pixels from {window[0]:g} (black) to {window[1]:g} (white)." if window else ""
    return (
        f"uint8 RGB [batch, {height}, {width}, 3]. Turn the image upright, and show any transparency on white.{deep} "
        f"{fits[preprocessing.fit]}. The filter is Pillow's `{preprocessing.interpolation.upper()}`, which smooths as "
        "it shrinks. The graph does any further crop, and the normalisation"
    )
