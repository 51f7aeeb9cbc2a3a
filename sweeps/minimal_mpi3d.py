"""The Minimal CBM paper's MPI3D experiment.

    python sweeps/minimal_mpi3d.py [--data mpi3d_real.npz]

`paper` has the paper's Table 8 and, from its code, β = 1 and the imbalance weights. We chose the number of seeds, the
validation cut, and γ = 0.3, since an independent rerun found the released loss to compress harder than the paper
reports. `quick` trains a small CNN on 2,000 images per class and split.
"""

from sweeps import ByPreset, Study
from sweeps.protocols import (
    RENDERED_ARTEFACTS,
    RENDERED_PAPER,
    RENDERED_QUICK,
    RENDERED_SMOKE,
    minimal_arms,
    minimal_base,
)

STUDY = Study(
    question="Which models leak nuisances on MPI3D?",
    base=minimal_base(
        {"data.name": "mpi3d"}, RENDERED_PAPER, RENDERED_QUICK | {"data.max_per_class": 2000}, RENDERED_SMOKE
    ),
    arms=minimal_arms(0.3, 1, 3, 5),
    seeds=ByPreset(1, 2, 3),
    papers=("Minimal",),
    artefacts=RENDERED_ARTEFACTS,
)

if __name__ == "__main__":
    STUDY.main()
