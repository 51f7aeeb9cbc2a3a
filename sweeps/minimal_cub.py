"""The Minimal CBM paper's CUB experiment: 12 of the 28 groups are concepts, and the rest nuisances.

    python sweeps/minimal_cub.py --data CUB_FOLDER

`paper` has the paper's Table 8 and, from its code, β = 0.1 and the 1,024-unit layer. It uses Koh's labels and
validation split, and each seed draws its own groups. We chose the number of seeds. `quick` keeps one subset of groups,
freezes ResNet-18 and takes four minutes on two cores for 50 classes.
"""

from sweeps import ByPreset, Study
from sweeps.protocols import FROZEN, KOH_LABELS, MINIMAL_ARTEFACTS, SMOKE, minimal_arms, minimal_base

DATA = {
    "data.name": "cub",
    "data.keep_groups": ByPreset(3, 12, 12),
    "model.concept_weight": 0.1,
    "eval.policies": "prefix,confidence:group,random:group",
}
PAPER = KOH_LABELS | {
    "backbone.name": "inception_v3.tv_in1k",
    "backbone.frozen": False,
    "model.encoder_hidden": 1024,
    "model.head_hidden": 256,
    "train.lr": 2e-2,
    "train.epochs": 250,
    "train.step_epochs": 100,
    "train.augment": "crop",
}

STUDY = Study(
    question="Which models leak nuisances on CUB?",
    base=minimal_base(DATA, PAPER, FROZEN | {"train.epochs": 36, "eval.every": 12}, SMOKE),
    arms=minimal_arms(0.05, 0.1, 0.3),
    seeds=ByPreset(1, 3, 3),
    papers=("Minimal",),
    artefacts=MINIMAL_ARTEFACTS,
)

if __name__ == "__main__":
    STUDY.main()
