"""Ours: does the minimal bottleneck make a nested model's early corrections work better, and what does it cost?

    python sweeps/combined_cub.py --data CUB_FOLDER

All three models get one budget and one objective that means the same for flat and nested heads: the area under
the full head's correction curve. `quick` takes a few minutes on two cores. Neither paper has this experiment, so
every setting is ours (protocols.py).
"""

from sweeps import Arm, ByPreset, LogUniform, Study
from sweeps.protocols import FROZEN, KOH_LABELS, SHORT_FINE_TUNING, SMOKE

CUB = {
    "data.name": "cub",
    "model.nesting": "8-16-32-64-112",
    "eval.metrics": "cka,ois,calibration,stopping_rule",
}
# Koh's imbalance weights make the concept loss several times larger than the models' own ranges expect.
KOH_WEIGHTS = ByPreset({}, {}, {"model.concept_weight": LogUniform(0.003, 0.3)})

STUDY = Study(
    question="Does minimal_matryoshka correct better than its parents, and at what cost?",
    base=ByPreset(SMOKE | CUB | {"eval.metrics": "cka"}, FROZEN | CUB, SHORT_FINE_TUNING | KOH_LABELS | CUB),
    arms=[
        Arm(name, {"model.name": name}, search=KOH_WEIGHTS, own_search=True)
        for name in ("matryoshka", "minimal", "minimal_matryoshka")
    ],
    objective="correction_auc",
    seeds=ByPreset(2, 5, 5),
    samples=ByPreset(1, 12, 24),
    papers=("Matryoshka", "Minimal"),
    artefacts=("the combined model against its parents",),
)

if __name__ == "__main__":
    STUDY.main()
