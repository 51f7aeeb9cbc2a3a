"""CIFAR-10 (Krizhevsky, 2009) with concepts that are model-labelled by CLIP."""

from pathlib import Path

import numpy as np

from cbmcore.config.digests import digest
from cbmcore.config.errors import Unavailable
from cbmcore.data.clip import phrase_labels, read_phrases
from cbmcore.data.dataset import TEST, TRAIN, Dataset, Variable
from cbmcore.data.files import damaged, locate
from cbmcore.data.images.inputs import ImageArray
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.cache import downloads_root

PHRASES_SOURCE = "data/concept_sets/ of the Label-free-CBM repository (Oikarinen et al., 2023)"
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_RECORD = 1 + 3 * 32 * 32


@register_dataset("cifar10")
class Cifar10(DataSource):
    """The dataset `cifar10`: ten classes of small photos, with a concept for each phrase."""

    file_fields = ("phrases", "clip")

    phrases: str = ""
    """A file with one concept phrase a line. Default: `cifar10_filtered.txt` under `--data`."""
    clip: str = "ViT-B-32-quickgelu/openai"
    """The CLIP model: open_clip's `ARCHITECTURE/WEIGHTS`, or a folder."""

    def origin(self) -> str:
        return "CIFAR-10 (Krizhevsky, 2009), with the phrases of Oikarinen et al. (2023) and model-labelled concepts."

    def read(self, path: Path | None) -> Dataset:
        listing = Path(self.phrases) if self.phrases else locate(path, "cifar10_filtered.txt", source=PHRASES_SOURCE)
        phrases = read_phrases(listing)
        binary = path / "cifar-10-batches-bin" if path else None
        pixels, labels, split = _binary(binary) if binary and binary.is_dir() else _torchvision(path)
        inputs = ImageArray(digest(pixels), 32, np.arange(len(pixels)), lambda rows: [pixels[rows]])
        return Dataset(
            inputs=inputs,
            concepts=tuple(Variable(phrase) for phrase in phrases),
            concept_values=phrase_labels(inputs, phrases, self.clip),
            target=Variable("class", "categorical", CLASSES),
            labels=labels,
            split=split,
            notes=(f"Concepts are model-labelled by CLIP ({Path(self.clip).name}).",),
        )


def _torchvision(path: Path | None) -> tuple[Array, Array, Array]:
    """Read the dataset's Python version. torchvision unpickles it only after checking the official checksums."""
    from torchvision.datasets import CIFAR10

    local = path is not None and (path / CIFAR10.base_folder).is_dir()
    root = path if local else downloads_root() / "cifar10"
    try:
        train, test = (CIFAR10(root, train=part, download=not local) for part in (True, False))
    except (RuntimeError, OSError) as error:
        raise Unavailable(
            f"Could not load CIFAR-10 from {root} ({error}).\nUnpack {CIFAR10.url} into the --data folder."
        ) from None
    split = np.repeat([TRAIN, TEST], [len(train), len(test)])
    return np.concatenate([train.data, test.data]), np.array(train.targets + test.targets), split


def _binary(folder: Path) -> tuple[Array, Array, Array]:
    """Read the dataset's binary version: a label byte, then the red, green and blue planes."""
    batches = []
    for name in [*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin"]:
        raw = np.fromfile(locate(folder, name, source="the binary version of CIFAR-10"), np.uint8)
        if len(raw) % _RECORD or not len(raw):
            raise damaged(folder / name, f"its size is no multiple of {_RECORD} bytes")
        batches.append(raw.reshape(-1, _RECORD))
    records = np.concatenate(batches)
    split = np.repeat([TRAIN, TEST], [len(records) - len(batches[-1]), len(batches[-1])])
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0], split
