"""The further test sets of `data.test_sets`: labelled tables from elsewhere, and noisy copies of the test split."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from cbmcore.config.errors import UserError
from cbmcore.data.ablations import with_test_noise
from cbmcore.data.dataset import Dataset
from cbmcore.data.exposure import Exposure
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.inputs import decimal_mark, input_kind, input_names, inputs_of_type
from cbmcore.data.words import NUMBER, listed
from cbmcore.store.specs import noise_set_name


@dataclass(frozen=True)
class FurtherTestSet:
    """One entry of `data.test_sets`."""

    name: str
    path: str = ""
    """A table or its description. Empty for a noisy copy."""
    noise: float = 0.0
    """The share of each test image's pixels that turn black or white."""

    def __str__(self) -> str:
        return f"{self.name}={self.path}" if self.path else f"noise={self.noise:g}"

    def load(self, dataset: Dataset, exposure: Exposure | None = None) -> Dataset:
        """Return it as the test split of a dataset with the same concepts and classes.

        The rows in `exposure` are left out. By default those are the dataset's own training and validation rows.
        """
        if not self.path:
            return with_test_noise(replace(dataset, notes=()), self.noise)
        # Imported here, since training needs no table reader.
        from cbmcore.data.outside import TrainedOn, read_outside_data
        from cbmcore.data.tables.trained import Trained

        exposure = exposure or Exposure.of(dataset)
        inputs = dataset.inputs
        trained_on = TrainedOn(
            Trained(dataset.reading, dataset.concepts, dataset.target, input_kind(inputs), input_names(inputs)),
            decimal_mark(inputs),
            [view.decoding for _, view in inputs_of_type(inputs, ImageFiles)],
            exposure.seen,
            exposure.seen_subjects if len(exposure.seen_subjects) else None,
        )
        try:
            further = read_outside_data(trained_on, Path(self.path), {})
        except UserError as error:
            raise UserError(f"The test set {self.name}: {error}") from None
        positive = dataset.target.values[dataset.positive] if len(dataset.target.values) == 2 else ""
        return replace(further, positive_class=positive)


def parse_test_sets(text: str) -> list[FurtherTestSet]:
    """Parse entries of the form `NAME=PATH`, `PATH` or `noise=SHARE`, separated by commas."""
    sets = list(dict.fromkeys(map(_parse_entry, listed(text))))
    names = [further.name for further in sets]
    for name in names:
        if names.count(name) > 1 or name in ("train", "val", "test") or not re.fullmatch(r"\w[\w .-]*", name):
            raise UserError(f"data.test_sets: '{name}' can't name a set. Give each a name of its own, as NAME=PATH.")
    return sets


def _parse_entry(entry: str) -> FurtherTestSet:
    name, has_name, source = (part.strip() for part in entry.partition("="))
    if name == "noise" and re.match(NUMBER, source):
        if not 0 < float(source) <= 1:
            raise UserError(f"data.test_sets: noise={source} must be a share above 0, and at most 1.")
        return FurtherTestSet(noise_set_name(float(source)), noise=float(source))
    path = Path(source if has_name else name).expanduser().absolute()
    return FurtherTestSet(name if has_name else path.stem, str(path))
