"""Matryoshka, Minimal, their combination and the evidence model against a plain CBM on CUB, on equal budgets.

`cbm`, `matryoshka` and `minimal` are the papers' models. In each arm marked (ours), the head starts at zero and sees
corrections in training. So it does in `minimal_matryoshka`, which is our own combination.
A linear probe with no concepts is the control: it takes people's answers by the same rule as the others.

    python sweeps/mcbm_cub.py --data CUB_FOLDER

`--data` may also be the description of another dataset with 112 concepts. Searched: γ (`ib_weight`), both λs
(`level_weights`, `prototype_scale`), `concept_weight` and the nesting set. `quick` freezes DINOv2-small; its results
and its time are in docs/results.md. `paper` fine-tunes the Matryoshka paper's backbones on GPUs, and
searches among them. That paper gives no training settings; ours are `SHORT_FINE_TUNING` in protocols.py.
`staged` searches the same keys on those backbones' frozen features. It then fine-tunes each arm's three best configs
from their own heads, and searches only the rates. docs/results.md compares that with a direct search.
"""

from dataclasses import replace

from sweeps import Arm, ByPreset, Choice, LogUniform, Study
from sweeps.protocols import AS_PUBLISHED, DINO, FROZEN, KOH_LABELS, SHORT_FINE_TUNING, SMOKE, fine_tuned_from

RESNETS = ("resnet18.a1_in1k", "resnet50.a1_in1k")
COMMON = ByPreset(
    smoke={},
    quick={},
    paper={
        "backbone.name": Choice("inception_v3.tv_in1k", *RESNETS, "vit_base_patch16_224.augreg2_in21k_ft_in1k"),
        "model.concept_weight": LogUniform(0.003, 0.3),
        "train.lr": LogUniform(3e-4, 1e-2),
    },
)
NESTING = {"model.nesting": Choice("8-16-24-32-64-112", "8-16-32-64-112", "4-8-16-32-64-112")}
NESTED = ByPreset(NESTING, NESTING, COMMON.paper | NESTING)
POLICIES = {
    "eval.policies": "prefix,random,confidence,confidence:error=0.1,oracle,random:group,interview",
    "eval.metrics": "calibration,stopping_rule,ordering",
}
CUB = {"data.name": "cub"} | POLICIES
# Its table starts from the training counts, so on frozen features it needs half the epochs.
EVIDENCE = {"model.name": "evidence", "train.lr": 1e-3, "train.epochs": ByPreset(3, 30, 100, staged=30)}
PROBE = ByPreset(
    smoke={},
    quick={"train.head_lr": LogUniform(1e-3, 3e-2)},
    paper={key: span for key, span in COMMON.paper.items() if key != "model.concept_weight"},
    staged={"backbone.name": COMMON.paper["backbone.name"], "train.head_lr": LogUniform(1e-3, 3e-2)},
)

ARMS = [
    Arm("cbm", {"model.name": "cbm"} | AS_PUBLISHED, search=COMMON, own_search=True),
    Arm("cbm (ours)", {"model.name": "cbm"}, search=COMMON, own_search=True),
    Arm("matryoshka", {"model.name": "matryoshka"} | AS_PUBLISHED, search=NESTED, own_search=True),
    Arm("matryoshka (ours)", {"model.name": "matryoshka"}, search=NESTED, own_search=True),
    Arm("minimal", {"model.name": "minimal", "model.training_corrections": 0}, search=COMMON, own_search=True),
    Arm("minimal (ours)", {"model.name": "minimal"}, search=COMMON, own_search=True),
    Arm("minimal_matryoshka", {"model.name": "minimal_matryoshka"}, search=NESTED, own_search=True),
    Arm("evidence", EVIDENCE, search=COMMON, own_search=True),
    Arm("probe", {"model.name": "probe"}, search=PROBE, own_search=True),
]
STAGED_ARMS = [*(replace(arm, winners=3) for arm in ARMS), *(fine_tuned_from(arm.name) for arm in ARMS)]

STUDY = Study(
    question="Which of the Matryoshka, Minimal, evidence and plain models does best on birds, once tuned?",
    base=ByPreset(
        smoke=SMOKE | CUB,
        quick=FROZEN | CUB | DINO,
        paper=SHORT_FINE_TUNING | KOH_LABELS | CUB,
        staged=FROZEN | KOH_LABELS | CUB,
    ),
    arms=ByPreset(ARMS, ARMS, ARMS, staged=STAGED_ARMS),
    objective="correction_score",
    seeds=ByPreset(1, 3, 3),
    samples=ByPreset(1, 14, 24),
    papers=("Matryoshka", "Minimal"),
    artefacts=(
        "Matryoshka Tables 1, 2 and 6",
        "Matryoshka Figures 2, 3 and 5",
        "the spectral ratio",
        "search analysis",
    ),
)

if __name__ == "__main__":
    STUDY.main()
