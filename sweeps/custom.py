"""Your own table: a CBM against the Matryoshka, Minimal and evidence models, with a linear probe as the control.

    cbmsweep run custom --data table.csv

Images go through timm's DINOv2-small, which is far ahead of ResNets on fine-grained classes, and texts through MiniLM,
which needs `pip install '.[hf]'`. Both are frozen, and each search chooses between the encoder's output and four of its
layers. `feature:` columns are used as they are.
The nesting set doubles up to your number of concepts. docs/recipes/own-data.md describes the table.

The settings suit about a thousand medical images with a rare class: classes are weighted equally, configs are chosen by
balanced accuracy, and weight decay holds the heads back. With equal classes, the first two change nothing.
"""

from sweeps import Arm, ByPreset, Choice, LogUniform, Study, Uniform

RESNET = "resnet18.a1_in1k"
DINO = "vit_small_patch14_dinov2.lvd142m@224"
LAYERS = {"backbone.layers": Choice("output", "quarters", at_defaults=True)}
SEARCH = LAYERS | {"train.lr": LogUniform(1e-3, 3e-2), "model.dropout": Uniform(0, 0.5)}
SLOWER = SEARCH | {"train.lr": LogUniform(3e-4, 1e-2)}  # For an encoder with a hidden layer.
PROBE = LAYERS | {"train.head_lr": LogUniform(1e-3, 3e-2)}

STUDY = Study(
    question="Which concept bottleneck model suits your own table?",
    base={
        "data.name": "table",
        "backbone.for_images": ByPreset(RESNET, DINO, DINO),
        "model.categorical": "softmax",
        "train.epochs": ByPreset(3, 60, 120),
        "train.batch_size": 64,
        "train.head_lr": 2e-2,
        "train.weight_decay": 0.05,
        "train.balance_classes": True,
        "eval.every": 5,
        "eval.policies": "prefix,random,confidence,confidence:error=0.1,interview",
        "eval.metrics": "calibration,stopping_rule,cka,urr",
    },
    arms=[
        *(
            Arm(name, {"model.name": name}, search=SEARCH, own_search=True)
            for name in ("cbm", "matryoshka", "minimal", "minimal_matryoshka")
        ),
        Arm("evidence", {"model.name": "evidence", "train.lr": 1e-3}, search=SLOWER, own_search=True, if_suited=True),
        Arm("probe", {"model.name": "probe"}, search=PROBE, own_search=True, if_suited=True),
    ],
    objective="balanced_score",
    seeds=ByPreset(1, 3, 5),
    samples=ByPreset(1, 12, 32),
    artefacts=("results per level", "correction curves", "leakage, if the table has nuisances"),
)

if __name__ == "__main__":
    STUDY.main()
