"""The evidence model with its own settings on the benchmark's image tasks: what does each question buy?

    python sweeps/fewest_questions.py --data FOLDER

FOLDER holds cub/ and wbcatt/. Nothing is searched: the model's defaults were chosen on these tasks' validation splits.
docs/recipes/fewest-questions.md describes the model's policy.
"""

from sweeps import Arm, ByPreset, Study
from sweeps.benchmark import TASKS


def arms(preset: str, *tasks: str) -> list[Arm]:
    return [Arm(f"evidence on {task}", TASKS[preset][task] | {"model.name": "evidence"}, task=task) for task in tasks]


FROZEN = arms("quick", "cub", "cub quarter", "wbcatt")

STUDY = Study(
    question="How few questions to an expert does the evidence model need?",
    base={
        "train.lr": 1e-3,
        "train.head_lr": 1e-2,
        "train.weight_decay": 0.05,
        "eval.every": 6,
        "eval.policies": "prefix,random:group,information,information:error=0.1",
    },
    arms=ByPreset(arms("smoke", "toy birds"), FROZEN, FROZEN),
    seeds=ByPreset(1, 3, 5),
    artefacts=("correction curves",),
)

if __name__ == "__main__":
    STUDY.main()
