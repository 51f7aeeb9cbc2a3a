"""The part `side_channel`: what the concepts alone achieve, and what the path around them adds."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.models.protocol import Correction
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed

_NAMES = {
    (False, False): "shut_accuracy",
    (False, True): "shut_corrected_accuracy",
    (True, False): "open_accuracy",
    (True, True): "open_corrected_accuracy",
}
"""By whether the side channel is open, and whether the concepts are corrected."""


def _side_channel(seen: Observed, _: Context) -> Iterator[Measurement]:
    def output(is_open: bool, state: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        return seen.model.side_channel_output(state, Correction(values, mask), is_open)

    concepts, known, target = seen.truth
    for (is_open, is_corrected), name in _NAMES.items():
        logits = seen.map(partial(output, is_open), concepts, known & is_corrected)
        share = seen.corrected_share(None, len(seen.order) if is_corrected else 0)
        predicted = seen.decisive(logits, share=share).argmax(1)
        yield Measurement.mean_of(name, len(seen.order), (predicted == target).double())


_NEEDS = (Need.CLASSES, Need.CONCEPTS)
_SPECS = [
    MetricSpec(name, "side_channel", "fraction", rate="over_samples", needs=_NEEDS, is_objective=False)
    for name in _NAMES.values()
]
SIDE_CHANNEL = Part("side_channel", _side_channel, tuple(_SPECS), _NEEDS, has_scores=True)
