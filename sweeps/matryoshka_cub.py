"""The Matryoshka paper's CUB experiments, other than its baselines and backbones.

    python sweeps/matryoshka_cub.py --data CUB_FOLDER

`paper` fine-tunes Inception-v3 on the paper's nesting set with uniform λ_d. The paper gives no α, optimiser, epochs or
augmentation: ours are `FINE_TUNED` in protocols.py. `quick` freezes ResNet-18 and takes a few minutes on two cores.
"""

from sweeps import Arm, ByPreset, Study
from sweeps.protocols import matryoshka_base

STUDY = Study(
    question="How do nested heads, their order and their training compare on CUB?",
    base=matryoshka_base("cub", "8-16-24-32-64-112"),
    arms=[
        Arm("matryoshka", {"eval.metrics": "calibration,stopping_rule,ordering"}),
        Arm("other order", grid={"model.order": ["random", "weight"]}),
        Arm("efficient", {"model.shared_head": True}, grid={"model.level_sampling": ["all", "random"]}),
        Arm("sequential", {"train.mode": "sequential"}),
        Arm("flat 16", {"model.name": "cbm", "model.top_k": 16}),
        Arm("independent cbm", {"model.name": "cbm", "train.mode": "independent"}),
    ],
    seeds=ByPreset(1, 5, 5),
    artefacts=(
        "Matryoshka Tables 2, 5, 6 and 7",
        "Matryoshka Figures 2, 3, 4b and 5",
        "Matryoshka D.2, D.4 and D.6",
    ),
)

if __name__ == "__main__":
    STUDY.main()
