import gc

import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image

import cbmcore
from cbmcore import UserError
from cbmcore.data.summary.describe import describe, warnings
from cbmcore.data.tables.formats import text_table as table_file

from support import blobs

HEADER = "label,split,red_wing,bill,concept:length,nuisance:camera,feature:0"
ROWS = [
    f"{('robin', 'grèbe')[i % 2]},{('train', 'train', 'val', 'test')[i // 2 % 4]},{'' if i == 3 else int(i % 3 == 0)},"
    f"{('cone', 'hook', 'needle')[i % 3]},{10.5 + i * 0.25},{'AB'[i // 4 % 2]},{i / 8}"
    for i in range(16)
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"


def load(tmp_path, text, name="table.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return cbmcore.load("table", tmp_path / name, **options)


def test_a_clean_table(tmp_path):
    data = load(tmp_path, CLEAN)
    assert [(c.name, c.kind) for c in data.concepts] == [
        ("red_wing", "binary"),
        ("bill", "categorical"),
        ("length", "continuous"),
    ]
    np.testing.assert_equal(data.concept_values[2:4], [[0, 2, 11], [np.nan, 0, 11.25]])
    assert (data.target.values, data.nuisances[0].name) == (("grèbe", "robin"), "camera")
    assert data.split[:8].tolist() == [0, 0, 0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n,,,,,,\n  \n"),
        "Birds, by label and wing\n\n" + CLEAN,
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("robin", "Robin", 3)
        .replace("train", "TRAIN")
        .replace("label", "Label")
        .replace("nuisance:", "Nuisance: "),
        CLEAN.replace(",1,", ",Yes,").replace(",0,", ",no,").replace(",,", ",N/A,"),
        CLEAN.replace(",0,", ",-1,"),
        CLEAN.replace("è", "e\u0300", 2),
    ],
)
def test_untidy_tables_read_like_the_clean_one(tmp_path, text):
    assert load(tmp_path, text).fingerprint == load(tmp_path, CLEAN).fingerprint


def test_xlsx_parquet_and_a_named_encoding(tmp_path):
    clean = load(tmp_path, CLEAN).fingerprint
    frame = pd.read_csv(tmp_path / "table.csv")
    frame.to_excel(tmp_path / "table.xlsx", index=False, startrow=2)
    frame.to_parquet(tmp_path / "table.parquet")
    assert {cbmcore.load("table", tmp_path / f"table.{kind}").fingerprint for kind in ("xlsx", "parquet")} == {clean}
    assert load(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252").fingerprint == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("cp1252"), "data.encoding"),
        (CLEAN.replace("11.25", "11.2 cm"), r"Row 5, column 'concept:length': '11.2 cm' is not a plain number"),
        ("title\n" + CLEAN.replace("\n", "\n \n").replace("11.25", "x"), r"Row 10, column 'concept:length'"),
        (CLEAN.replace("11.25", '"1,125"'), "Row 5, column 'concept:length'.*decimal or a thousands comma"),
        (
            CLEAN.replace(",1,", ",yes,").replace(",0,", ",no,").replace(",,", ",mabye,"),
            "Row 5.*'mabye' is neither yes nor no",
        ),
        (CLEAN.replace(",,", ",-1,"), "Row 5, column 'red_wing': '-1' beside 0"),
        (CLEAN.replace("val", "holdout"), "Row 6, column 'split': 'holdout'"),
        (CLEAN.replace("robin", "", 1), "Row 2, column 'label'.*is empty or unknown"),
        (CLEAN.replace("11.25,", ""), "row 5: 6 cells under a header of 7"),
        (CLEAN.replace("bill", "Red_Wing"), "2 columns called 'red_wing'"),
        (CLEAN.replace("bill", ""), "column 4 has values but no name"),
        (CLEAN.replace("label", "class"), "data.target=NAME"),
        (HEADER, "no rows"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def test_columns_can_be_renamed_retyped_and_ignored(tmp_path):
    text = CLEAN.replace("11.25", '"1,125"').replace("concept:", "")
    data = load(
        tmp_path, text, target="length", decimal="point", ignore="Bill", continuous="red_wing", unrelated="camera"
    )
    assert (data.is_classification, data.labels[3], data.nuisances[0].task_related) == (False, 1125, False)
    assert [(c.name, c.kind) for c in data.concepts] == [("label", "categorical"), ("red_wing", "continuous")]
    with pytest.raises(UserError, match="Did you mean 'bill'"):
        load(tmp_path, CLEAN, ignore="bil")


def test_a_table_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "MAX_ROWS", 10)
    with pytest.raises(UserError, match=r"has 16 rows. The limits are 10 rows"):
        load(tmp_path, CLEAN)


def test_what_spoils_a_study_is_pointed_out(tmp_path):
    (tmp_path / "photos").mkdir()
    for i in range(24):
        Image.new("RGB", (8, 8), (i % 23, 0, 0)).save(tmp_path / f"photos/{i}.png")
    labels = [2 if i == 22 else i % 2 for i in range(24)]
    rows = [
        f"photos\\{i}.png,{'abc'[label]},{'test' if i > 19 else 'train'},{i},{'xyz'[label]},1" + f",{i // 3 % 2}" * 2
        for i, label in enumerate(labels)
    ]
    data = load(
        tmp_path,
        "\n".join(["image,label,split,serial,copy,always,one,two", *rows]),
        ignore="serial",
        giveaways="keep",
        conflicts="keep",
    )
    found = "\n".join(warnings(data))
    assert len(warnings(data)) == 2
    assert "'copy' equals the target" in found
    assert "no training sample" in found
    assert "photos/23.png" not in data.inputs.names
    assert (describe(data).facts["Constant"], describe(data).facts["Duplicates"]) == ("1: always", "1: one = two")


def test_a_workbook_is_closed_also_when_it_is_refused(tmp_path):
    file = tmp_path / "table.xlsx"
    blobs(40).to_excel(file, index=False)
    gc.disable()  # Collecting a forgotten workbook would close it.
    try:
        cbmcore.load("table", file)
        with pytest.raises(UserError, match="0 sheets"):
            cbmcore.load("table", file, target="absent")
        assert str(file) not in {opened.path for opened in psutil.Process().open_files()}
    finally:
        gc.enable()
