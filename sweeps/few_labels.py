"""How many rows need concept labels? The evidence model against MixCEM, a plain CBM and the control.

    python sweeps/few_labels.py --data WBCATT_FOLDER

Every training row keeps its class, and only a share keeps its concepts: 50, 100, 300 or all of WBCAtt's 6,169.
Validation and test keep theirs. `--data` may also be the description of your own data. Nothing is searched, since a
search would use all the validation labels. The results and the time are in docs/results.md.
"""

from sweeps import Arm, ByPreset, Study
from sweeps.protocols import SMOKE, TINY_BASELINES

DATA = {"data.name": "wbcatt", "eval.policies": "prefix,random,confidence", "eval.metrics": "calibration"}
FROZEN = {
    "backbone.name": "resnet18.a1_in1k",
    "model.dropout": 0.2,
    "model.concept_weight": 0.5,
    "train.epochs": ByPreset(3, 18, 54),
    "train.head_lr": 1e-2,
    "train.weight_decay": 0.05,
    "eval.every": 6,
}
SHARES = [0.0081, 0.0162, 0.0486, 1]
GRID = {"data.concept_fraction": ByPreset([0.25, 1], SHARES, SHARES)}
EVIDENCE = {"model.name": "evidence", "model.dropout": 0.3, "model.concept_weight": 0.3, "train.lr": 1e-3}

STUDY = Study(
    question="How few rows with concept labels are enough?",
    base=ByPreset(SMOKE | DATA | TINY_BASELINES, FROZEN | DATA, FROZEN | DATA),
    arms=[
        Arm("evidence", EVIDENCE, GRID),
        Arm("mixcem", {"model.name": "mixcem"}, GRID),
        Arm("cbm", {"model.name": "cbm"}, GRID),
        Arm("probe", {"model.name": "probe", "eval.policies": "counted_random"}, GRID),
    ],
    seeds=ByPreset(1, 3, 5),
    artefacts=("accuracy, concept quality and correction area against the labelled rows",),
)

if __name__ == "__main__":
    STUDY.main()
