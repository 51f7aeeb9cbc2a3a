import numpy as np
import pandas as pd
import pytest

import cbmcore
from cbmcore import UserError

from support import blobs, invoke, model_config


@pytest.fixture(scope="module")
def model(table, tmp_path_factory):
    return cbmcore.export(cbmcore.train(model_config("cbm", table), table), tmp_path_factory.mktemp("model"))


def cases():
    """The columns are in another order than in training, and one row has a gap."""
    frame = blobs(6, seed=0).iloc[:, ::-1].assign(id=["=1+1", *"bcdef"])
    frame.loc[4, "feature:3"] = np.nan
    return frame.assign(**{"correct:a::c0": [None, "yes", "no", None, None, "maybe"]})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_each_row_gets_its_own_corrections_and_a_bad_row_costs_only_itself(suffix, model, tmp_path):
    cases().to_csv(tmp_path / "cases.csv", index=False)
    out = tmp_path / f"out.{suffix}"
    printed = invoke("predict", model, tmp_path / "cases.csv", "--out", out, "--all")
    assert "6 rows. 2 have an `error`" in " ".join(printed.split())
    found, predictor = getattr(pd, f"read_{suffix}")(out), cbmcore.Predictor(model)
    vectors = blobs(6).filter(like="feature:").to_numpy()
    for row, corrections in enumerate([{}, {"a::c0": True}, {"a::c0": False}, {}]):
        expected = predictor.predict(vectors[row], corrections)
        assert (found.predicted[row], found.probability[row]) == (
            expected.label,
            pytest.approx(expected.probability, abs=1e-5),
        )
        largest = max(expected.concepts, key=lambda concept: abs(concept.contribution))
        assert found.because[row].startswith(largest.name)
        assert found[f"contribution:{largest.name}"][row] == pytest.approx(largest.contribution, abs=1e-4)
    assert "'feature:3' is empty" in found.error[4]
    assert "takes yes or no" in found.error[5]
    assert found.id[0] == ("'=1+1" if suffix == "csv" else "=1+1")


def test_an_untidy_table_gives_the_same_and_a_wrong_one_is_named(model, tmp_path):
    cases().to_csv(tmp_path / "clean.csv", index=False)
    text = cases().rename(columns=str.upper).to_csv(index=False, sep=";")
    (tmp_path / "untidy.csv").write_text(f"My cases\n\n{text}\n\n", "utf-8-sig")
    for name in ("clean", "untidy"):
        invoke("predict", model, tmp_path / f"{name}.csv", "--out", tmp_path / f"{name}.parquet")
    clean, untidy = (pd.read_parquet(tmp_path / f"{name}.parquet").probability for name in ("clean", "untidy"))
    pd.testing.assert_series_equal(clean, untidy)
    for frame, message in [
        (cases().drop(columns="feature:7"), "lacks 1 of the model's features: feature:7"),
        (cases().assign(**{"correct:a::c9": 1}), "Unknown concept in wrong.csv"),
    ]:
        frame.to_csv(tmp_path / "wrong.csv", index=False)
        with pytest.raises(UserError, match=message):
            invoke("predict", model, tmp_path / "wrong.csv")


def test_tables_of_texts_and_of_paths(generated, tmp_path):
    reviews = generated("reviews") / "reviews.csv"
    quick = {"model.name": "cbm", "train.epochs": 1}
    text = quick | {"data.name": "table", "data.text": "review", "backbone.name": str(generated("bert"))}
    images = quick | {"data.name": "cub", "backbone.name": str(generated("dinov2"))}
    paths = [str(path) for path in sorted(generated("cub").rglob("*.jpg"))[:3]]
    pd.DataFrame({"path": paths}).to_csv(tmp_path / "paths.csv", index=False)
    for name, run, file, samples in [
        ("text", cbmcore.train(text, reviews), reviews, pd.read_csv(reviews).review),
        ("images", cbmcore.train(images, generated("cub")), tmp_path / "paths.csv", paths),
    ]:
        folder = cbmcore.export(run, tmp_path / name)
        invoke("predict", folder, file, "--out", tmp_path / "out.csv")
        expected = [result.probability or np.nan for _, result in cbmcore.Predictor(folder).predict_many(samples)]
        assert pd.read_csv(tmp_path / "out.csv").probability.tolist() == pytest.approx(expected, abs=1e-5, nan_ok=True)
    assert "from 2 concepts" in invoke("predict", tmp_path / "text", pd.read_csv(reviews).review[0])
    printed = invoke("predict", tmp_path / "images", paths[0])
    assert "--all shows the other 102 concepts" in printed
