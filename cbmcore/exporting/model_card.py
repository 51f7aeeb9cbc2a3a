"""An export's model card: its data, scores, operating point and limits, and how to load it."""

import math
import re
from typing import Any

from cbmcore.base.errors import some
from cbmcore.built_in import MODELS
from cbmcore.exporting.trust_record import trust_sentences

SCORE_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "positive_predictive_value": "Positive predictive value",
    "negative_predictive_value": "Negative predictive value",
    "auroc": "AUROC",
    "positive_average_precision": "Average precision",
    "r2": "R²",
    "concept_accuracy": "Concept accuracy",
    "corrected_accuracy": "Accuracy, all corrected",
    "corrected_r2": "R², all corrected",
}
"""The scores that an export keeps. All are shown in percent."""
AS_FACTS = ("corrected_accuracy", "corrected_r2")
"""Those of a perfect expert whose answers are taken as facts."""

_LOADING = """\
## How to load it

```python
import cbmcore

model = cbmcore.Predictor("THIS_FOLDER")
print(model.predict(SAMPLE))
```

`cbmsweep predict`, `cbmsweep score` and `cbmsweep serve` take this folder too. None of them needs a network.
"""


def _text(value: object) -> str:
    """A user's text, which Markdown must leave as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(str(value).split()))


def model_card(description: dict[str, Any], doubts: bool, has_onnx: bool) -> str:
    sections = [_data(description), _scores(description), _limits(description, doubts), _LOADING]
    return "\n".join([*sections, *([_onnx(description)] if has_onnx else [])])


def _data(description: dict[str, Any]) -> str:
    target, concepts, provenance = description["target"], description["concepts"], description["provenance"]
    inputs = "an image" if description["preprocessing"] else "a text" if description["encoder"] else "a row of features"
    classes = f"one of {len(target['values'])} classes ({_text(some(target['values'], 10))})"
    names = _text(some([concept["name"] for concept in concepts], 10))
    verb = (
        "asks about"
        if MODELS[description["model"]["model.name"]].no_concepts and description["answers"]
        else "predicts"
    )
    use = " ".join(trust_sentences(description["answers"]))
    if description["side_inputs"]:
        use = "They are CLIP phrases, which can't be corrected."
    return (
        f"# A {_text(description['model']['model.name'])} model of {_text(target['name'])}\n\n"
        f"It reads {inputs}, {verb} {len(concepts)} concept(s) ({names}), and answers with "
        f"{classes if target['values'] else 'a number'}. {use}\n\n## Data\n\n"
        f"It was trained on the dataset {_text(provenance['config']['data.name'])}, with the fingerprint "
        f"{provenance['data_fingerprint']}. {_text(' '.join(provenance['data_notes']))}\n"
    )


def _scores(description: dict[str, Any]) -> str:
    scores = description["test_scores"]
    lines = ["## Scores", "", f"On {scores.get('samples', 0):,.0f} test samples, for this one run.", ""]
    lines += ["| Score | % |", "|---|---|"]
    lines += [f"| {title} | {100 * scores[name]:.1f} |" for name, title in SCORE_TITLES.items() if name in scores]
    if point := description["operating_point"]:
        lines.append(
            f"\nIt answers {_text(point['positive'])} if that class's uncalibrated probability exceeds "
            f"{(1 + math.tanh(point['log_odds'] / 2)) / 2:.3g}. That operating point was set on validation. Accuracy "
            "is that of the likelier class."
        )
    return "\n".join([*lines, ""])


def _limits(description: dict[str, Any], doubts: bool) -> str:
    limits = ["The scores hold for data like its test split. Check it on your own with `cbmsweep score`."]
    if description["calibration"]:
        limits.append("Its probabilities were calibrated on validation, without corrections, at that mix of classes.")
    if doubts:
        limits.append(
            "It calls an input unfamiliar if that is far from its training data. A near one can still fool it."
        )
        limits.append(
            "It holds no sample, only a hash of each. Whoever has an input can tell whether it was trained on."
        )
    else:
        limits.append(
            "It can't tell an unfamiliar input. Run its study again, which retrains nothing, and export anew."
        )
    return "\n".join(["## Limits", "", *(f"- {limit}" for limit in limits), ""])


def _onnx(description: dict[str, Any]) -> str:
    if preprocessing := description["preprocessing"]:
        height, width = (
            max(preprocessing["resized"], preprocessing["size"]) if preprocessing["crop"] else preprocessing["resized"]
        )
        inputs = (
            f"uint8 RGB [batch, {height}, {width}, 3], as `Predictor.prepare` gives it (fit: {preprocessing['fit']})"
        )
    elif encoder := description["encoder"]:
        inputs = f"token ids [batch, {encoder['max_tokens']}], padded with -1, as `Predictor.prepare` gives them"
    else:
        inputs = f"float [batch, {description['vector_size']}], in the order of `input_names` in model.json"
    return (
        f"## model.onnx\n\n- `input`: {inputs}.\n"
        "- `corrections`: float [batch, concepts], with NaN where there is none. A category is its index.\n"
        "  They count as a person's answers do in `Predictor.predict`.\n"
        "- `concepts`: a probability for each binary concept and each category, and a value for each number.\n"
        "- `classes`: calibrated probabilities in the order of `target` in model.json, or the number.\n"
        "- `answer`: the index of the class that it answers, or -1 for an unfamiliar input.\n"
    )
