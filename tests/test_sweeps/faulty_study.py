"""A user's study whose loss term misbehaves on request. The tests copy it into a scratch folder."""

import os
import signal
import time
import traceback
from pathlib import Path

import torch

from cbmcore import register_loss
from cbmcore.config.errors import Unavailable
from sweeps import Arm, LogUniform, Study

FOLDER = Path(os.environ.get("FAULTS", "."))


KINDS = ["die", "nan", "memory", "hang", "always_die", "fill", "broken", "poison", "slow", "too_big", "offline"]
poisoned = []


@register_loss("fault")
def fault(model, state, batch):
    """The term's weight picks the fault. Most happen at the 14th step, in the fourth epoch, while their file exists."""
    kind = KINDS[int(model.config.extra_loss_weight) - 1]
    if kind == "too_big":
        torch.empty(2**55)
    if any(frame.name == "time_steps" for frame in traceback.extract_stack()):
        return 0 * state.sum()
    if poisoned:
        raise RuntimeError("CUDA error: device-side assert triggered")
    if kind == "slow" and not (FOLDER / "hurry").exists():
        time.sleep(1)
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
        if kind == "broken":
            raise OSError(f"Process {os.getpid()} lost its disk")
        if kind == "offline":
            trigger.unlink()
            raise Unavailable("The hub did not answer.")
        if kind == "poison":
            trigger.unlink()
            poisoned.append(True)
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
        *(faulty(name, weight) for weight, name in enumerate(KINDS, 1)),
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
