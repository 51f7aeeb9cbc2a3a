"""Ours: does the minimal bottleneck make a nested model's early corrections work better, and what does it cost?

    python sweeps/combined_cub.py --data CUB_FOLDER

All three models get one budget and one objective that means the same for flat and nested heads: the area under
the full head's correction curve. `quick` takes a few minutes on two cores. Neither paper has this experiment, so
every setting is ours (protocols.py).
"""

from sweeps import Arm, ByPreset, Study
from sweeps.protocols import FINE_TUNED, FROZEN, SMOKE

CUB = {
    "data.name": "cub",
    "model.nesting": "8-16-32-64-112",
    "eval.metrics": "cka,ois,calibration,stopping_rule",
}

STUDY = Study(
    question="Does minimal_matryoshka correct better than its parents, and at what cost?",
    base=ByPreset(SMOKE | CUB | {"eval.metrics": "cka"}, FROZEN | CUB, FINE_TUNED | CUB),
    arms=[Arm(name, {"model.name": name}, own_search=True) for name in ("matryoshka", "minimal", "minimal_matryoshka")],
    objective="correction_auc",
    seeds=ByPreset(2, 5, 5),
    samples=ByPreset(1, 12, 24),
    artefacts=("the combined model against its parents",),
)

if __name__ == "__main__":
    STUDY.main()
