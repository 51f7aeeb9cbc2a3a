"""CEBaB: restaurant reviews, their stars, and what each says of food, ambiance, service and noise."""

from pathlib import Path

from cbmcore.data.dataset import Dataset
from cbmcore.data.download import download
from cbmcore.data.files import locate
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.data.table.description import read_description

URL = "https://raw.githubusercontent.com/CEBaBing/CEBaB/gh-pages/CEBaB-v1.1.zip"
MD5 = "32870e9587058eb2f48dc57fe24dde29"
_DESCRIPTION = Path(__file__).parent / "descriptions" / "cebab.yaml"


@register_dataset("cebab")
class Cebab(DataSource):
    """The dataset `cebab`: reviews with one to five stars, and four concepts."""

    def origin(self) -> str:
        return "CEBaB 1.1 (Abraham et al., 2022; CC BY 4.0), with its inclusive training set."

    def read(self, path: Path | None) -> Dataset:
        from cbmcore.data.table.reader import read_dataset

        path = path or download("cebab", URL, MD5)
        found = (
            path if path.is_file() else locate(path, "CEBaB-v1.1.zip", "CEBaB-v1.1/dev.json", "dev.json", source=URL)
        )
        root = found / "CEBaB-v1.1" if found.suffix == ".zip" else found.parent
        return read_dataset(read_description(_DESCRIPTION), root)
