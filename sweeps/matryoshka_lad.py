"""The Matryoshka paper's LAD experiment.

    python sweeps/matryoshka_lad.py --data LAD_FOLDER

`paper` has the paper's nesting set. It doesn't say how 359 attributes became 256: we keep the best by mRMR. The
training settings are Koh's (`FINE_TUNED` in protocols.py, for 30 epochs). `cbmsweep rank lad --split all` ranks all
359.
"""

from sweeps import ByPreset, Study
from sweeps.protocols import STANDARD_AND_EFFICIENT, matryoshka_base

STUDY = Study(
    question="How many concepts does LAD need?",
    base=matryoshka_base("lad", "8-16-24-32-64-128-K", {"data.top_concepts": 256}, paper_epochs=30),
    arms=STANDARD_AND_EFFICIENT,
    seeds=ByPreset(1, 3, 3),
    papers=("Matryoshka",),
    artefacts=("Matryoshka Tables 2 and 9", "Matryoshka Figure 3"),
)

if __name__ == "__main__":
    STUDY.main()
