"""CelebA (Liu et al., 2015), from the official text files or Kaggle's CSV files."""

import re
from pathlib import Path

import numpy as np

from cbmcore.config.errors import unknown
from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.files import damaged, locate, one_of, read_lines
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.source import DataSource, register_dataset

SOURCE = "the CelebA project page or its Kaggle copy, which allow no automatic download"


@register_dataset("celeba")
class CelebA(DataSource):
    """The dataset `celeba`: faces with 40 attributes, one of which is the target."""

    target: str = "Attractive"
    """The attribute or column to predict."""
    target_as_concept: bool = False
    """Keep the target among the concepts, as the Matryoshka paper's Table 8 does."""

    def origin(self) -> str:
        return "CelebA (Liu, Luo, Wang and Tang, 2015)."

    def read(self, path: Path | None) -> Dataset:
        attributes = _find(path, "list_attr_celeba", "Anno")
        root = path or attributes.parent
        names, files, values = _attributes(attributes)
        partitions = _find(path, "list_eval_partition", "Eval")
        split = dict(read_lines(partitions, _partition))
        missing = [file for file in files if file not in split]
        if missing:
            raise damaged(partitions, f"it lacks {len(missing):,} images, such as {missing[0]}")

        lowered = [name.lower() for name in names]
        if self.target.lower() not in lowered:
            raise unknown("data.target", self.target, names)
        target = lowered.index(self.target.lower())
        kept = [j for j in range(len(names)) if self.target_as_concept or j != target]
        nested = root / "img_align_celeba" / "img_align_celeba"
        return Dataset(
            inputs=ImageFiles(nested if nested.is_dir() else nested.parent, np.array(files)),
            concepts=tuple(Variable(names[j]) for j in kept),
            concept_values=values[:, kept],
            target=Variable(names[target], "categorical", (f"not {names[target]}", names[target])),
            labels=values[:, target],
            split=np.array([split[file] for file in files]),
        )


def _find(path: Path | None, stem: str, folder: str) -> Path:
    return locate(path, f"{stem}.txt", f"{stem}.csv", f"{folder}/{stem}.txt", source=SOURCE)


def _fields(line: str) -> list[str]:
    return re.findall(r'[^\s,;"]+', line)


def _partition(line: str) -> tuple[str, int]:
    file, part = _fields(line)
    return file, -1 if file.lower() == "image_id" else one_of("012")(part)


def _attributes(path: Path) -> tuple[list[str], list[str], np.ndarray]:
    names: list[str] = []
    sign = one_of((-1, 1))

    def parse(line: str) -> tuple[str, bytes] | None:
        fields = _fields(line)
        if not names:  # The count line is skipped, since shortened copies keep a wrong one.
            names.extend(field for field in fields if len(fields) > 1 and field.lower() != "image_id")
            return None
        if len(fields) != len(names) + 1:
            raise ValueError(line)
        return fields[0], bytes(map(sign, fields[1:]))

    rows = [row for row in read_lines(path, parse) if row]
    if not rows or "1" in names or "-1" in names:
        raise damaged(path, "it needs a line of attribute names and then a row per image")
    values = np.frombuffer(b"".join(bits for _, bits in rows), np.uint8).reshape(len(rows), -1)
    return names, [file for file, _ in rows], values
