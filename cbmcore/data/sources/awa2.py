"""Animals with Attributes 2 (Xian et al., 2017), with the official binary class matrix."""

from pathlib import Path

import numpy as np

from cbmcore.data.dataset import TRAIN, Dataset, Variable
from cbmcore.data.files import locate, numbers, read_lines, read_numbered
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.data.sources.download import download

URL = "https://cvml.ista.ac.at/AwA2/AwA2-data.zip"


@register_dataset("awa2")
class Awa2(DataSource):
    """The dataset `awa2`: 50 kinds of animal, with 85 attributes a class."""

    def origin(self) -> str:
        return "Animals with Attributes 2 (Xian, Lampert, Schiele and Akata)."

    def read(self, path: Path | None) -> Dataset:
        path = path or download("awa2", URL)
        listing = locate(path, "classes.txt", "Animals_with_Attributes2/classes.txt", source=URL)
        root = listing.parent
        classes = read_numbered(listing, str)
        attributes = read_numbered(locate(root, "predicates.txt", source=URL), str)
        matrix_file = locate(root, "predicate-matrix-binary.txt", source=URL)
        matrix = np.array(read_lines(matrix_file, numbers(len(attributes)), len(classes)))

        folder = root / "JPEGImages"
        images = [
            (label, f"{name}/{file.name}")
            for label, name in enumerate(classes)
            for file in sorted((folder / name).glob("[!.]*.jpg"))
        ]
        notes = () if images else ("JPEGImages holds no images, so each class counts as one row.",)
        labels, files = zip(*images or [(i, f"{name}/*.jpg") for i, name in enumerate(classes)], strict=True)
        return Dataset(
            inputs=ImageFiles(folder, np.array(files)),
            concepts=tuple(Variable(name) for name in attributes),
            concept_values=matrix[list(labels)],
            target=Variable("animal", "categorical", tuple(name.replace("+", " ") for name in classes)),
            labels=np.array(labels),
            split=np.full(len(labels), TRAIN),
            notes=notes,
        )
