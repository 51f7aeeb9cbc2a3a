"""The Matryoshka paper's CelebA experiment, with Attractive as the target.

    python sweeps/matryoshka_celeba.py --data CELEBA_FOLDER

The paper's 40 concepts include the target, so one correction gives the answer away. We use the other 39;
`--set data.target_as_concept=true` gives the paper's. The training settings are Koh's (`FINE_TUNED` in protocols.py,
for 10 epochs). `quick` uses 5,000 images per class and split.
"""

from sweeps import ByPreset, Study
from sweeps.protocols import STANDARD_AND_EFFICIENT, matryoshka_base

STUDY = Study(
    question="How many concepts does CelebA need?",
    base=matryoshka_base("celeba", "8-16-24-32-K", {"data.max_per_class": ByPreset(24, 5000, None)}, paper_epochs=10),
    arms=STANDARD_AND_EFFICIENT,
    seeds=ByPreset(1, 3, 3),
    papers=("Matryoshka",),
    artefacts=("Matryoshka Tables 2 and 8", "Matryoshka Figure 3"),
)

if __name__ == "__main__":
    STUDY.main()
