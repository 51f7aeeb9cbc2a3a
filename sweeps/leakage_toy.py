"""Do CBMs leak, and does the minimal bottleneck stop it? On a small rendered set built as Shapes3D's is.

    python sweeps/leakage_toy.py

The label is a lookup of the concepts and two nuisances, so a model can only solve the task by leaking. Expect the
CBM to do so, and the minimal model at high γ to fall to the accuracy that concepts allow. `quick` takes under
8 minutes on two cores. `paper` has the Minimal CBM paper's Shapes3D settings; the γ below 1 is ours.
"""

from sweeps import Arm, ByPreset, Study
from sweeps.protocols import (
    RENDERED_ARTEFACTS,
    RENDERED_PAPER,
    RENDERED_QUICK,
    RENDERED_SMOKE,
    minimal_arms,
    minimal_base,
)

STUDY = Study(
    question="Which models leak nuisances, on built-in data?",
    base=minimal_base(
        {"data.name": "toy_shapes"}, RENDERED_PAPER, RENDERED_QUICK, RENDERED_SMOKE | {"data.samples": 400}
    ),
    arms=[
        *minimal_arms(0.3, 1, 3, 5),
        Arm("hard", {"model.name": "hard"}),
        Arm("matryoshka", {"model.name": "matryoshka"}),
        Arm("minimal_matryoshka", {"model.name": "minimal_matryoshka", "model.ib_weight": 5}),
    ],
    seeds=ByPreset(1, 3, 5),
    papers=("Minimal",),
    artefacts=RENDERED_ARTEFACTS,
)

if __name__ == "__main__":
    STUDY.main()
