"""The whole product in three minutes, on rendered birds that need no download.

    cbmsweep run demo

Expect accuracy to rise with the number of concepts, and again when they are corrected.
"""

from sweeps import Arm, ByPreset, Choice, LogUniform, Study

NESTING = {"model.nesting": Choice("8-16-32", "8-12-16-24-32")}
# The small network here is trained too, so the evidence model needs no hidden layer of its own.
EVIDENCE = {"model.concept_weight": LogUniform(0.05, 3)}

STUDY = Study(
    question="The Matryoshka, Minimal and evidence models against a plain CBM, on built-in data.",
    base={
        "data.name": "toy_birds",
        "data.samples": ByPreset(480, 3840, 15360),
        "train.epochs": ByPreset(3, 9, 27),
        "train.batch_size": 64,
        "train.head_lr": 2e-2,
        "eval.policies": "prefix,random,confidence,interview",
        "eval.metrics": "calibration,stopping_rule,urr",
    },
    arms=[
        Arm("cbm", {"model.name": "cbm"}, own_search=True),
        Arm("matryoshka", {"model.name": "matryoshka"}, search=NESTING, own_search=True),
        Arm("minimal", {"model.name": "minimal"}, own_search=True),
        Arm("minimal_matryoshka", {"model.name": "minimal_matryoshka"}, search=NESTING, own_search=True),
        Arm("evidence", {"model.name": "evidence", "model.encoder_hidden": 0, "model.dropout": 0}, search=EVIDENCE),
        Arm("probe", {"model.name": "probe"}, own_search=True),
    ],
    objective="correction_score",
    seeds=ByPreset(1, 3, 5),
    samples=ByPreset(2, 8, 32),
    artefacts=("results per level", "correction curves", "search analysis"),
)

if __name__ == "__main__":
    STUDY.main()
