"""The Large-scale Attribute Dataset (Zhao et al., 2018)."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from cbmcore.data.dataset import TEST, TRAIN, Dataset, Variable
from cbmcore.data.files import damaged, locate, numbers, read_lines
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.data.statistics.ordering import mrmr

SOURCE = "the LAD authors' release, which allows no automatic download"


@register_dataset("lad")
class Lad(DataSource):
    """The dataset `lad`: 230 classes of objects, with 359 attributes a class."""

    top_concepts: PositiveInt | None = None
    """Keep only this many attributes, the best by mRMR on the class matrix (256 in the Matryoshka paper)."""

    def origin(self) -> str:
        return "LAD (Zhao, Fu, Liang, Wu, Wang and Wang, 2018)."

    def read(self, path: Path | None) -> Dataset:
        listing = locate(path, "attribute_list.txt", "LAD_annotations/attribute_list.txt", source=SOURCE)
        folder = listing.parent
        attributes = read_lines(listing, _named)
        classes = dict(read_lines(locate(folder, "label_list.txt", source=SOURCE), _named))
        position = {key: index for index, key in enumerate(classes)}
        vector = numbers(len(attributes))
        means = read_lines(
            locate(folder, "attributes_per_class.txt", source=SOURCE),
            lambda line: (position[line.split(",")[0]], vector(line.split(",", 1)[1])),
            len(classes),
        )
        repeats = Counter(name for _, name in attributes)
        by_class = Dataset(
            inputs=ImageFiles(folder.parent, np.array([f"{folder.name}/images.txt/{key}" for key in classes])),
            concepts=tuple(
                Variable(f"{name} [{key}]" if repeats[name] > 1 else name, group=f"{key[5]} {name.split(':')[0]}")
                for key, name in attributes
            ),
            concept_values=np.array([values for _, values in sorted(means)]) >= 0.5,
            target=Variable("class", "categorical", tuple(classes.values())),
            labels=np.arange(len(classes)),
            split=np.full(len(classes), TRAIN),
        )
        if self.top_concepts is not None:
            best = mrmr(by_class, np.arange(len(classes))).order[: self.top_concepts]
            kept = by_class.keep_concepts(np.isin(np.arange(len(attributes)), best))
            by_class = replace(kept, nuisances=())
        if not (folder / "images.txt").exists():
            return by_class.noting("images.txt is absent, so each class counts as one row.")

        split = _split(locate(folder, "split_supervisedlearning.txt", source=SOURCE))

        def image(line: str) -> tuple[int, int, str]:
            key, label, rest = (field.strip() for field in line.split(",", 2))
            return split[int(key)], position[label], rest.split("],", 1)[1].strip()

        parts, labels, files = zip(*read_lines(folder / "images.txt", image), strict=True)
        roots = [folder.parent, folder.parent / "LAD_images", folder]
        root = next((root for root in roots if (root / "images").is_dir()), roots[0])
        return replace(by_class.take(np.array(labels)), inputs=ImageFiles(root, np.array(files)), split=np.array(parts))


def _named(line: str) -> tuple[str, str]:
    """The id and English name of an `id, English, Chinese` line."""
    key, rest = line.split(",", 1)
    return key.strip(), rest.rsplit(",", 1)[0].strip()


def _split(path: Path) -> dict[int, int]:
    entries = read_lines(path, lambda line: line.lower() if line.endswith(":") else int(line))
    if entries[0] != "train+val:" or "test:" not in entries:
        raise damaged(path, "it needs the headings 'train+val:' and 'test:'")
    test = entries.index("test:")
    return {key: TEST if place > test else TRAIN for place, key in enumerate(entries) if isinstance(key, int)}
