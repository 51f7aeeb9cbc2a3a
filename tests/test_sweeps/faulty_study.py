"""A user's study whose loss term misbehaves on request. The tests copy it into a scratch folder."""

import os
import signal
import time
from pathlib import Path

import torch

from cbmcore import register_loss
from sweeps import Arm, LogUniform, Study

FOLDER = Path(os.environ.get("FAULTS", "."))


@register_loss("fault")
def fault(model, state, batch):
    """The term's weight picks the fault. Each happens at the 14th step, in the fourth epoch, while its file exists."""
    kind = {1: "die", 2: "nan", 3: "memory", 4: "hang", 5: "always_die", 6: "fill"}.get(model.config.extra_loss_weight)
    model.steps = getattr(model, "steps", 0) + 1
    with (FOLDER / f"steps-{kind}").open("a") as log:
        log.write(".")
    if (model.steps == 14 or kind == "always_die") and (trigger := FOLDER / str(kind)).exists():
        if kind in ("die", "always_die") and os.environ.get("RANK", "0") == "0":
            trigger.unlink() if kind == "die" else None
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "nan":
            return state.sum() * torch.nan
        if kind == "memory":
            torch.empty(2**55)
        if kind == "fill":
            Path(trigger.read_text()).write_bytes(bytes(2**23)) if not Path(trigger.read_text()).exists() else None
        if kind == "hang":
            (FOLDER / f"hanging-{os.getpid()}").write_text(".")
            while trigger.exists():
                time.sleep(0.1)
    return 0 * state.sum()


def faulty(name, weight, **search):
    return Arm(name, {"model.extra_loss": "fault", "model.extra_loss_weight": weight}, **search)


RATES = {"train.lr": LogUniform(1e-4, 0.05)}
STUDY = Study(
    "What happens when things go wrong?",
    [
        Arm("plain"),
        Arm("searched", search=RATES),
        *(
            faulty(name, weight)
            for weight, name in enumerate(["die", "nan", "memory", "hang", "always_die", "fill"], 1)
        ),
        faulty("hang searched", 4, search=RATES),
    ],
    {
        "data.name": "table",
        "model.name": "minimal_matryoshka",
        "train.epochs": 9,
        "train.batch_size": 100,
        "train.lr": 0.03,
    },
    seeds=1,
    samples=4,
)
