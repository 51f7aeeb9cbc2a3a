"""Every baseline on CUB, tuned on equal budgets (Matryoshka Table 1).

    python sweeps/baselines_cub.py --data CUB_FOLDER [--set model.phrases=PHRASES.txt]

The two CLIP models join when they are given phrases or similarities. `quick` freezes ResNet-18 and takes under
20 minutes on two cores for 50 classes. `paper` fine-tunes Inception-v3 on Koh's labels, and starts each search from
the model's authors' settings, their epochs included. We chose 300 epochs where they stop early, and the search
ranges. That is some 180 runs of up to 300 epochs; `--samples 1` trains the authors' settings alone.
"""

from typing import Any

from sweeps import Arm, ByPreset, LogUniform, Study
from sweeps.protocols import AS_PUBLISHED, CLIP, FROZEN, KOH_LABELS, LIGHT_BASELINES, PROXIMAL, SMOKE, TINY_BASELINES

CUB = {"data.name": "cub", "model.nesting": "8-16-24-32-64-112", "eval.metrics": "calibration"} | AS_PUBLISHED
TUNED = KOH_LABELS | {"backbone.name": "inception_v3.tv_in1k", "backbone.frozen": False}
RATE = ByPreset({}, {"train.lr": LogUniform(5e-4, 1e-2)}, {"train.lr": LogUniform(1e-4, 2e-2)})
AROUND_KOH = ByPreset(RATE.smoke, RATE.quick, RATE.paper | {"model.concept_weight": LogUniform(0.003, 0.3)})
PHRASES = ("model.phrases", "model.similarities")


def arm(name: str, model: str, config: dict[str, Any] | None = None, needs: tuple[str, ...] = ()) -> Arm:
    keys = {"model.name": model} | (config or {})
    search = AROUND_KOH if model in ("cbm", "matryoshka") else RATE
    return Arm(
        name,
        keys,
        search={} if needs else search,
        own_search=True,
        authors_training=ByPreset(False, False, True),
        needs=needs,
    )


STUDY = Study(
    question="How do the two papers' models compare with every baseline on CUB?",
    base=ByPreset(
        SMOKE | CUB | TINY_BASELINES,
        FROZEN | CUB | LIGHT_BASELINES | {"train.epochs": 36, "eval.every": 12},
        CUB | TUNED,
    ),
    arms=[
        arm("vanilla", "vanilla"),
        arm("cbm joint", "cbm"),
        arm("cbm sequential", "cbm", {"train.mode": "sequential"}),
        arm("cbm independent", "cbm", {"train.mode": "independent"}),
        *(arm(name, name) for name in ("hard", "cem", "ecbm", "arcbm", "scbm", "matryoshka", "minimal")),
        arm("efficient", "matryoshka", {"model.shared_head": True}),
        arm("label_free", "label_free", CLIP | PROXIMAL | {"train.epochs": ByPreset(3, 100, 5000)}, PHRASES),
        arm("sparse", "sparse", CLIP | {"train.epochs": ByPreset(3, 100, 10)}, PHRASES),
    ],
    seeds=ByPreset(1, 3, 3),
    samples=ByPreset(1, 5, 12),
    papers=("Matryoshka", "Minimal"),
    artefacts=("Matryoshka Table 1", "correction curves"),
)

if __name__ == "__main__":
    STUDY.main()
