"""One-vs-rest against multiclass concepts on an imbalanced spiral (Minimal Figures 6 and 7).

    python sweeps/minimal_spiral.py

The paper gives no settings for it, so all of these are ours. It takes under a minute.
"""

from sweeps import Arm, ByPreset, Study

STUDY = Study(
    question="What goes wrong when a categorical concept is treated as one-vs-rest?",
    base={
        "data.name": "spiral",
        "backbone.name": "mlp",
        "model.head_hidden": 32,
        "train.epochs": ByPreset(3, 200, 1000),
        "train.batch_size": 64,
        "eval.every": 20,
        "eval.metrics": "calibration,decision_map,latent_density",
        "eval.policies": "prefix",
    },
    arms=[
        Arm("cbm", {"model.name": "cbm", "model.categorical": "one_vs_rest"}),
        Arm("minimal", {"model.name": "minimal", "model.categorical": "softmax"}),
    ],
    seeds=ByPreset(1, 3, 5),
    papers=("Minimal",),
    artefacts=("Minimal Figures 6 and 7",),
)

if __name__ == "__main__":
    STUDY.main()
