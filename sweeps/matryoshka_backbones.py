"""The Matryoshka paper's backbones on CUB (its Figure 4a).

    python sweeps/matryoshka_backbones.py --data CUB_FOLDER

`paper` fine-tunes four backbones with Koh's settings (`FINE_TUNED` in protocols.py) and keeps CLIP frozen, as the paper
does; we chose which pretrained weights. `quick` freezes two ResNets and takes a minute once their features are
cached.
"""

from sweeps import Arm, ByPreset, Study
from sweeps.protocols import matryoshka_base

RESNETS = ["resnet18.a1_in1k", "resnet50.a1_in1k"]
TUNED = [*RESNETS, "inception_v3.tv_in1k", "vit_base_patch16_224.augreg2_in21k_ft_in1k"]
CLIP = {
    "backbone.name": "vit_base_patch32_clip_quickgelu_224.openai",
    "backbone.frozen": True,
    "train.optimizer": "adamw",
    "train.lr": 2e-3,
}
SMALL = [Arm("matryoshka", grid={"backbone.name": RESNETS})]

STUDY = Study(
    question="Does nesting work on every backbone?",
    base=matryoshka_base("cub", "8-16-24-32-64-112"),
    arms=ByPreset(
        SMALL, SMALL, [Arm("matryoshka", grid={"backbone.name": TUNED}), Arm("matryoshka on frozen CLIP", CLIP)]
    ),
    seeds=ByPreset(1, 3, 3),
    papers=("Matryoshka",),
    artefacts=("Matryoshka Figure 4a",),
)

if __name__ == "__main__":
    STUDY.main()
