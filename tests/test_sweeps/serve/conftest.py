import pandas as pd
import pytest

import cbmcore

from serving import ODD
from support import model_config, photo_table


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder with 96 `images`, and a `model` of them. One concept's name looks like markup."""
    folder = tmp_path_factory.mktemp("photos")
    table = photo_table(folder)
    pd.read_csv(table).rename(columns={"a::c0": ODD}).to_csv(table, index=False)
    keys = {"backbone.name": "small_cnn", "backbone.image_size": 12, "train.epochs": 2}
    cbmcore.export(cbmcore.train(model_config("evidence", table) | keys, table), folder / "model")
    return folder


@pytest.fixture(scope="session")
def rows_run(table):
    return cbmcore.train(model_config("cbm", table), table)


@pytest.fixture(scope="session")
def rows_folder(rows_run, tmp_path_factory):
    return cbmcore.export(rows_run, tmp_path_factory.mktemp("rows"))


@pytest.fixture(scope="session")
def rows_model(rows_folder):
    return cbmcore.Predictor(rows_folder)
