"""What does each question to a perfect expert buy? The evidence model against a linear probe with a counted table.

    python sweeps/fewest_questions.py --data FOLDER

FOLDER holds cub/ and wbcatt/. Nothing is searched: the model's defaults were chosen on these tasks' validation splits.
docs/recipes/fewest-questions.md describes the model's policy.
"""

from sweeps import Arm, ByPreset, Study
from sweeps.protocols import CUB_50, RANDOM_FEATURES, TOY_BIRDS, Keys

TOY = {"toy birds": TOY_BIRDS | RANDOM_FEATURES | {"train.epochs": 2}}
FROZEN = {
    "cub": CUB_50 | {"train.epochs": 36},
    "cub quarter": CUB_50 | {"train.epochs": 36, "data.keep_groups": 7},
    "wbcatt": {"data.name": "wbcatt", "backbone.name": "resnet18.a1_in1k", "train.epochs": 18},
}
POLICIES = {
    "evidence": "prefix,random:group,information,information:error=0.1",
    "probe": "counted_random:group,counted:error=0.1",
}


def arms(tasks: dict[str, Keys]) -> list[Arm]:
    return [
        Arm(f"{model} on {task}", keys | {"model.name": model, "eval.policies": policies}, task=task)
        for task, keys in tasks.items()
        for model, policies in POLICIES.items()
    ]


STUDY = Study(
    question="How few questions to an expert does the evidence model need?",
    base={"train.lr": 1e-3, "train.head_lr": 1e-2, "train.weight_decay": 0.05, "eval.every": 6},
    arms=ByPreset(arms(TOY), arms(FROZEN), arms(FROZEN)),
    seeds=ByPreset(1, 3, 5),
    artefacts=("correction curves",),
)

if __name__ == "__main__":
    STUDY.main()
