"""The Minimal CBM paper's CIFAR-10 experiment: 64 of 143 CLIP-labelled phrases are concepts, and the rest nuisances.

    python sweeps/minimal_cifar10.py --data FOLDER_WITH_cifar10_filtered.txt

It needs the `clip` extra. `paper` has the paper's Table 8, and from its code β = 0.1 and a learning rate of 2e-4,
which is twice the table's. Each seed draws its own concepts. We chose the number of seeds and the validation cut.
"""

from sweeps import ByPreset, Study
from sweeps.protocols import MINIMAL_ARTEFACTS, RENDERED_QUICK, RENDERED_SMOKE, minimal_arms, minimal_base

PAPER = {
    "backbone.name": "two_conv",
    "model.head_hidden": 64,
    "model.concept_weight": 0.1,
    "train.optimizer": "adam",
    "train.lr": 2e-4,
    "train.epochs": 200,
    "train.step_epochs": 80,
    "train.augment": "flip",
    "train.balance_concepts": False,
}
QUICK = RENDERED_QUICK | {"data.max_per_class": 1000, "model.concept_weight": 0.1}

STUDY = Study(
    question="Which models leak nuisances on CIFAR-10?",
    base=minimal_base({"data.name": "cifar10", "data.keep_groups": ByPreset(8, 64, 64)}, PAPER, QUICK, RENDERED_SMOKE),
    arms=minimal_arms(0.1, 0.3, 0.5),
    seeds=ByPreset(1, 2, 3),
    papers=("Minimal",),
    artefacts=MINIMAL_ARTEFACTS,
)

if __name__ == "__main__":
    STUDY.main()
