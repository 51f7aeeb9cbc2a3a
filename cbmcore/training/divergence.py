"""Finding where a training first went wrong. Each step's values stay on the device until its epoch has ended."""

from collections.abc import Sequence

from torch import Tensor


def first_fault(terms: Sequence[str], losses: Tensor, parameters: Sequence[str], gradients: Tensor) -> str:
    """Name the first step at which a loss term or a gradient wasn't finite, or return an empty text.

    `losses` is [steps, terms], and `gradients` [steps, parameters] has the sum of each parameter's gradient.
    """
    steps = zip(losses.isfinite().tolist(), gradients.isfinite().tolist(), strict=True)
    for step, (finite_losses, finite_gradients) in enumerate(steps):
        where = f"at step {step + 1} of {len(losses)}"
        if not all(finite_losses):
            place = finite_losses.index(False)
            return f"The loss term '{terms[place]}' was {losses[step, place].item()} {where}"
        if not all(finite_gradients):
            return f"The gradient of {parameters[finite_gradients.index(False)]} wasn't finite {where}"
    return ""
