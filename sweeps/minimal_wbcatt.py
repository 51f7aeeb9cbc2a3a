"""The Minimal CBM paper's leakage experiment on real nuisances: WBCAtt, with six of its 11 attributes held out.

    python sweeps/minimal_wbcatt.py --data WBCATT_FOLDER

People labelled each cell, so the kept attributes don't determine the others as a bird's class does, and URR has room.
The paper doesn't use this dataset, so every setting is ours. `quick` freezes ResNet-18; its results are in
docs/recipes/minimal-paper.md. `paper` fine-tunes it, and each seed draws its own attributes.
"""

from sweeps import ByPreset, Study
from sweeps.protocols import FROZEN, SMOKE, minimal_arms, minimal_base

DATA = {"data.name": "wbcatt", "data.keep_groups": 5, "eval.policies": "prefix,random"}
QUICK = FROZEN | {"model.dropout": 0.1, "model.encoder_hidden": 128, "train.epochs": 18, "eval.every": 6}
PAPER = {
    "backbone.name": "resnet18.a1_in1k",
    "backbone.frozen": False,
    "train.lr": 5e-3,
    "train.epochs": 50,
    "train.step_epochs": 20,
    "train.augment": "flip",
}

STUDY = Study(
    question="Which models leak the attributes that they weren't given, on blood cells?",
    base=minimal_base(DATA, PAPER, QUICK, SMOKE),
    arms=minimal_arms(0.1, 0.3, 1, 3, 10),
    seeds=ByPreset(1, 3, 3),
    papers=("Minimal",),
    artefacts=("Minimal Tables 3, 5, 6 and 7", "Minimal Figure 4", "URR against γ"),
)

if __name__ == "__main__":
    STUDY.main()
