"""The Matryoshka paper's CUB experiments, other than its baselines and backbones.

    python sweeps/matryoshka_cub.py --data CUB_FOLDER

`paper` fine-tunes Inception-v3 on the paper's nesting set with uniform λ_d. The paper gives no α, optimiser, epochs or
augmentation: we take Koh et al.'s (`FINE_TUNED` in protocols.py).
`quick` freezes ResNet-18 and takes a few minutes on two cores.
"""

from sweeps import Arm, ByPreset, Study
from sweeps.protocols import KOH_TWO_STAGES, matryoshka_base

SEQUENTIAL = {"train.mode": "sequential"}
INDEPENDENT = {"model.name": "cbm", "train.mode": "independent"}
KOH_SEQUENTIAL = SEQUENTIAL | KOH_TWO_STAGES | {"train.head_epochs": 1000}
KOH_INDEPENDENT = INDEPENDENT | KOH_TWO_STAGES | {"train.head_epochs": 500}
# D.4 ranks the concepts by this head's weights, which look quite different under AdamW and under Koh's SGD.
BY_SGD = INDEPENDENT | {"train.optimizer": "sgd", "train.lr": 0.01, "train.head_lr": 0.01, "train.weight_decay": 5e-5}

STUDY = Study(
    question="How do nested heads, their order and their training compare on CUB?",
    base=matryoshka_base("cub", "8-16-24-32-64-112"),
    arms=[
        Arm("matryoshka", {"eval.metrics": "calibration,stopping_rule,ordering"}),
        Arm("other order", grid={"model.order": ["random", "weight"]}),
        Arm("efficient", {"model.shared_head": True}, grid={"model.level_sampling": ["all", "random"]}),
        Arm("sequential", ByPreset(SEQUENTIAL, SEQUENTIAL, KOH_SEQUENTIAL)),
        Arm("flat 16", {"model.name": "cbm", "model.top_k": 16}),
        Arm("independent cbm", ByPreset(INDEPENDENT, INDEPENDENT, KOH_INDEPENDENT)),
        Arm("independent cbm by SGD", ByPreset(BY_SGD, BY_SGD, KOH_INDEPENDENT)),
    ],
    seeds=ByPreset(1, 5, 5),
    papers=("Matryoshka",),
    artefacts=(
        "Matryoshka Tables 2, 5, 6 and 7",
        "Matryoshka Figures 2, 3, 4b and 5",
        "Matryoshka D.2, D.4 and D.6",
    ),
)

if __name__ == "__main__":
    STUDY.main()
