"""Settings that several studies share. Each `ByPreset` gives smoke, quick and paper, in that order."""

from typing import Any

from sweeps import Arm, ByPreset, LogUniform

Keys = dict[str, Any]

DINO: Keys = {"backbone.name": "vit_small_patch14_dinov2.lvd142m", "backbone.image_size": 224}
MINILM: Keys = {"backbone.name": "hf:sentence-transformers/all-MiniLM-L6-v2"}
CUB_50: Keys = {
    "data.name": "cub",
    "data.votes": "koh",
    "data.max_classes": 50,
    "backbone.name": "hf:facebook/dinov2-small",
}
TOY_BIRDS: Keys = {"data.name": "toy_birds", "data.samples": 480, "data.max_classes": 4, "model.top_k": 8}
RANDOM_FEATURES: Keys = {"backbone.name": "resnet10t", "backbone.pretrained": False, "backbone.image_size": 32}

# A linear probe's recipe, for cached features.
FROZEN: Keys = {
    "backbone.name": "resnet18.a1_in1k",
    "model.dropout": 0.4,
    "train.epochs": 60,
    "train.head_lr": 2e-2,
    "train.weight_decay": 0.2,
    "eval.every": 5,
}
TINY_DATA: Keys = {"data.max_classes": 6, "data.max_per_class": 8}
SMOKE: Keys = FROZEN | TINY_DATA | {"backbone.image_size": 64, "train.epochs": 3, "eval.repeats": 1}

# The Matryoshka paper says only that Inception-v3 is fine-tuned, so these are the settings of Koh et al.'s joint CBM.
# They divide their loss by 1 + 112 · 0.01, which the rate and the decay absorb here. They train for up to 1,000 epochs
# and stop after 100 without a gain; the fixed 300 are ours. The report lists the other departures.
FINE_TUNED: Keys = {
    "backbone.name": "inception_v3.tv_in1k",
    "backbone.frozen": False,
    "backbone.aux_weight": 0.4,
    "train.optimizer": "sgd",
    "train.lr": 1e-3 / 2.12,
    "train.weight_decay": 4e-4 * 2.12,
    "train.batch_size": 64,
    "train.epochs": 300,
    "train.schedule": "constant",
    "train.augment": "crop",
    "train.balance_concepts": True,
    "train.balance_scope": "both",
    "model.concept_weight": 0.01,
}
# Where Koh et al. train the concepts first, their loss is a mean over the 112, and the head has a rate of its own.
KOH_TWO_STAGES: Keys = {
    "model.concept_weight": 1 / 112,
    "train.lr": 0.01,
    "train.head_lr": 1e-3,
    "train.weight_decay": 4e-5,
}
# Ours, for searches, which train each model dozens of times: a third of the epochs, with a schedule to make up for it.
SHORT_FINE_TUNING: Keys = FINE_TUNED | {"train.epochs": 100, "train.schedule": "one_cycle", "train.lr": 2e-3}
KOH_LABELS: Keys = {"data.votes": "koh"}
# The papers' models see no corrections in training. Ours do by default, so a study of a paper's claims sets these.
AS_PUBLISHED: Keys = {"model.training_corrections": 0, "model.correction": "mean"}

CLIP: Keys = {"backbone.frozen": True, "train.weight_decay": 0, "train.head_lr": None}
# The proximal step of Label-free CBM's elastic net is exact only for plain SGD.
PROXIMAL: Keys = {"train.optimizer": "sgd", "train.momentum": 0, "train.lr": 0.1}

# Fewer samples and narrower layers, so that the costly baselines fit in minutes on a CPU.
LIGHT_BASELINES: Keys = {"model.samples": 25, "model.energy_width": 128, "eval.repeats": 2}
TINY_BASELINES: Keys = {
    "model.samples": 4,
    "model.energy_width": 8,
    "model.concept_hidden": 4,
    "model.embedding_size": 2,
    "model.inference_steps": 3,
}


def fine_tuned_from(parent: str, epochs: int = 25, samples: int = 6) -> Arm:
    """Return an arm that fine-tunes the winners of a frozen arm from their own heads, and searches only the rates."""
    config = {
        "train.start_from": f"#{parent}",
        "backbone.frozen": False,
        "train.epochs": epochs,
        "train.batch_size": 64,
        "train.augment": "crop",
        "train.weight_decay": 0.05,
        "train.backbone_lr": 1e-4,
        "train.lr": 3e-4,
        "train.head_lr": None,
    }
    rates = {"train.backbone_lr": LogUniform(1e-5, 1e-3), "train.lr": LogUniform(3e-5, 3e-3)}
    return Arm(f"{parent} fine-tuned", config, search=rates, samples=samples)


def matryoshka_base(dataset: str, nesting: str, data: Keys | None = None, paper_epochs: int = 300) -> ByPreset:
    common = {"data.name": dataset, "model.name": "matryoshka", "model.nesting": nesting} | AS_PUBLISHED | (data or {})
    paper = FINE_TUNED | (KOH_LABELS if dataset == "cub" else {}) | common | {"train.epochs": paper_epochs}
    return ByPreset(SMOKE | common, FROZEN | common, paper)


STANDARD_AND_EFFICIENT = [Arm("matryoshka"), Arm("efficient", {"model.shared_head": True})]

MINIMAL_ARTEFACTS = ("Minimal Tables 3, 5, 6 and 7", "Minimal Figures 4, 5 and 10")
RENDERED_ARTEFACTS = ("Minimal Tables 3 to 7", MINIMAL_ARTEFACTS[1])  # Only these sets have unrelated nuisances.


def minimal_arms(*gammas: float) -> list[Arm]:
    """Return the rows of the Minimal CBM paper's tables. ECBM reads its class as its authors' code does."""
    return [
        Arm("vanilla", {"model.name": "vanilla"}),
        Arm("cbm", {"model.name": "cbm"}),
        Arm("cem", {"model.name": "cem"}),
        Arm("ecbm", {"model.name": "ecbm", "model.class_inference": "descent"}),
        Arm("arcbm", {"model.name": "arcbm"}),
        Arm("scbm", {"model.name": "scbm"}),
        Arm("minimal", {"model.name": "minimal"}, grid={"model.ib_weight": list(gammas)}),
    ]


def minimal_base(data: Keys, paper: Keys, quick: Keys, smoke: Keys) -> ByPreset:
    """What that paper's experiments have in common (its Table 8, and its code), beside a dataset's own settings.

    Categorical concepts are one-vs-rest for every model, and each seed draws its own split and concepts, as there.
    `paper` adds the authors' estimator of URR, which takes minutes a run.
    """
    common = {"model.categorical": "one_vs_rest", "eval.metrics": "leakage,calibration"} | AS_PUBLISHED | data
    shared = {
        "data.resample": True,
        "eval.metrics": "leakage,urr_authors,calibration",
        "train.optimizer": "sgd",
        "train.weight_decay": 4e-5,
        "train.batch_size": 128,
        "train.schedule": "step",
        "train.balance_concepts": True,
    }
    return ByPreset(common | smoke | TINY_BASELINES, common | quick | LIGHT_BASELINES, common | shared | paper)


# For the rendered sets, where the paper trains ResNet-20 from scratch.
RENDERED_PAPER: Keys = {
    "backbone.name": "resnet20",
    "backbone.normalise": False,
    "model.head_hidden": 64,
    "model.concept_weight": 1,
    "train.lr": 6e-3,
    "train.epochs": 50,
    "train.step_epochs": 20,
}
RENDERED_QUICK: Keys = {
    "backbone.name": "small_cnn",
    "model.head_hidden": 64,
    "train.epochs": 12,
    "train.head_lr": 1e-2,
    "train.batch_size": 64,
    "eval.every": 4,
}
RENDERED_SMOKE: Keys = RENDERED_QUICK | {"data.max_per_class": 12, "train.epochs": 2, "eval.repeats": 1}
