"""The Minimal CBM paper's AwA2 experiment: 20 of the 85 attributes are concepts, and the rest nuisances.

    python sweeps/minimal_awa2.py [--data AWA2_FOLDER]

`paper` has the paper's Table 8. It names neither its 20 attributes nor β, split or augmentation: we take the first
20, β = 0.1 as on CUB, a seeded quarter for testing, and random crops. `quick` freezes ResNet-18 on 60 images per
class and split.
"""

from sweeps import ByPreset, Study
from sweeps.protocols import FROZEN, MINIMAL_ARTEFACTS, SMOKE, minimal_arms, minimal_base

DATA = {"data.name": "awa2", "data.keep_groups": 20, "data.subset": "first", "model.concept_weight": 0.1}
PAPER = {
    "backbone.name": "resnet50.a1_in1k",
    "backbone.frozen": False,
    "model.head_hidden": 256,
    "train.lr": 2e-2,
    "train.epochs": 120,
    "train.step_epochs": 50,
    "train.augment": "crop",
}

STUDY = Study(
    question="Which models leak nuisances on AwA2?",
    base=minimal_base(DATA, PAPER, FROZEN | {"data.max_per_class": 60, "train.epochs": 36}, SMOKE),
    arms=minimal_arms(0.05, 0.1, 0.3),
    seeds=ByPreset(1, 2, 3),
    papers=("Minimal",),
    artefacts=MINIMAL_ARTEFACTS,
)

if __name__ == "__main__":
    STUDY.main()
