"""WBCAtt: white blood cells, with 11 concepts that people labelled image by image."""

from pathlib import Path

from cbmcore.data.dataset import Dataset
from cbmcore.data.files import locate
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.data.sources.download import download
from cbmcore.data.tables.description import read_description

TABLES_URL = "https://raw.githubusercontent.com/apple2373/wbcatt/main/submission"
IMAGES_URL = "https://data.mendeley.com/public-files/datasets/snkd93bnjr/files/2fc38728-2ae7-4a62-a857-032af82334c3/file_downloaded"
_DESCRIPTION = Path(__file__).parent / "descriptions" / "wbcatt.yaml"


@register_dataset("wbcatt")
class Wbcatt(DataSource):
    """The dataset `wbcatt`: five kinds of white blood cell."""

    def origin(self) -> str:
        return "WBCAtt (Tsutsui, Pang and Wen, 2023; MIT), on the images of Acevedo et al. (2020; CC BY 4.0)."

    def read(self, path: Path | None) -> Dataset:
        from cbmcore.data.tables.reader import read_dataset

        description = read_description(_DESCRIPTION)
        second = description.second_labelling
        assert second is not None
        if path is not None:
            root = locate(path, description.table["train"], source=TABLES_URL).parent
            has_second = (root / second.table).exists()
            return read_dataset(description.model_copy(update={} if has_second else {"second_labelling": None}), root)
        tables = {split: _downloaded(file) for split, file in description.table.items()}
        second = second.model_copy(update={"table": _downloaded(second.table)})
        images = download("wbcatt-images", IMAGES_URL, file_name="PBC_dataset_normal_DIB.zip")
        return read_dataset(description.model_copy(update={"table": tables, "second_labelling": second}), images)


def _downloaded(file: str) -> str:
    return str(download(f"wbcatt-{Path(file).stem}", f"{TABLES_URL}/{file}", unpack=False).absolute() / file)
