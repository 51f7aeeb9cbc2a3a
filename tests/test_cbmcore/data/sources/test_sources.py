import hashlib
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import generated_data
import numpy as np
import pytest
import torch
from PIL import Image

import cbmcore
from cbmcore import UserError
from cbmcore.built_in import SOURCES
from cbmcore.data.checks.leaks import void_reasons
from cbmcore.data.clip import read_phrases
from cbmcore.data.dataset import group_ids
from cbmcore.data.images.decoding import Decoding
from cbmcore.data.images.inputs import open_image
from cbmcore.data.loading import load_annotations
from cbmcore.data.sources import cub, mpi3d, shapes3d
from cbmcore.data.sources.factors import lookup_dataset
from cbmcore.data.statistics.ceiling import concept_ceiling
from cbmcore.runtime.cache import cached_rows


@pytest.fixture
def cub_copy(generated, tmp_path):
    return shutil.copytree(generated("cub"), tmp_path / "cub")


def test_real_cub(real_data):
    data = cbmcore.load("cub", real_data / "cub")
    assert (len(data), len(data.target.values), len(data.concepts)) == (2889, 50, 112)
    assert [len(data.rows(split)) for split in ("train", "val", "test")] == [1200, 300, 1389]
    assert np.bincount(group_ids(data.concepts))[:8].tolist() == [4, 6, 6, 6, 3, 6, 1, 5]
    assert group_ids(data.concepts).max() == 27
    assert (data.concept_values.std(0) == 0).sum() == 6
    subset = cbmcore.load("cub", real_data / "cub", keep_groups=12)
    assert (group_ids(subset.concepts).max(), len(subset.concepts) + len(subset.nuisances)) == (11, 112)


def test_real_annotations_of_the_other_sets(real_data):
    awa2 = load_annotations(SOURCES["awa2"](keep_groups=20, subset="first"), real_data / "awa2")
    continuous = np.loadtxt(real_data / "awa2/Animals_with_Attributes2/predicate-matrix-continuous.txt")
    assert np.array_equal(np.hstack([awa2.concept_values, awa2.nuisance_values]), continuous > continuous.mean())
    assert (awa2.concepts[0].name, len(awa2.nuisances), awa2.target.values[1]) == ("black", 65, "grizzly bear")
    assert len({concept.name for concept in load_annotations(SOURCES["lad"](), real_data / "lad").concepts}) == 359
    assert load_annotations(SOURCES["lad"](top_concepts=256), real_data / "lad").concept_values.shape == (230, 256)
    assert len(read_phrases(real_data / "cifar10/cifar10_filtered.txt")) == 143
    with pytest.raises(UserError, match="None of the 50 images exists"):
        cbmcore.load("awa2", real_data / "awa2")


def test_the_fingerprint_follows_content_and_not_paths(generated, cub_copy):
    original = cbmcore.load("cub", generated("cub"))
    assert cbmcore.load("cub", cub_copy / "CUB_200_2011").fingerprint == original.fingerprint
    other_cut = cbmcore.load("cub", cub_copy, split_seed=1)
    assert other_cut.fingerprint != original.fingerprint
    assert np.array_equal(other_cut.rows("test"), original.rows("test"))
    assert np.bincount(original.labels[original.rows("val")]).tolist() == [2] * 6
    Image.new("RGB", (9, 9)).save(cub_copy / "CUB_200_2011/images/001.Bird/0.jpg")
    assert cbmcore.load("cub", cub_copy).fingerprint != original.fingerprint


def test_cub_votes(cub_copy):
    """In class 1, attribute 2 has one yes, two noes and five unseen; 5 is a tie; 7 has one yes and seven unseen."""
    votes = {2: ["1 4", "0 4", "0 3"] + ["0 1"] * 5, 5: ["1 2", "0 4"] * 4, 7: ["1 1"] + ["0 1"] * 7}
    rows = [
        f"{i + 1} {a} "
        f"{votes[a][i] if i < 8 and a in votes else '1 4' if i in range(8, 12) else '0 4'}{' 0 ' * (a == 10)} 1.5"
        for i in range(72)
        for a in range(1, 313)
    ]
    file = cub_copy / "CUB_200_2011" / cub.PER_IMAGE
    file.write_text("\n".join(rows))
    assert cbmcore.load("cub", cub_copy).concept_values[11, :4].tolist() == [0, 1, 1, 0]
    per_image = cbmcore.load("cub", cub_copy, votes="image", attributes="all")
    assert per_image.concept_values.shape == (72, 312)
    assert np.isnan(per_image.concept_values[:8, 1]).tolist() == [False] * 3 + [True] * 5
    file.write_text("\n".join(rows[:-5]))
    with pytest.raises(UserError, match="5 of its 22,464 rows are missing"):
        cbmcore.load("cub", cub_copy)


@pytest.mark.parametrize(
    "name", ["images.txt", "image_class_labels.txt", "train_test_split.txt", "../attributes.txt", cub.PER_CLASS]
)
def test_a_truncated_or_missing_file_is_named(cub_copy, name):
    file = cub_copy / "CUB_200_2011" / name
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(UserError, match=f"{file.name} is truncated"):
        cbmcore.load("cub", cub_copy)
    file.unlink()
    with pytest.raises(UserError, match=f"{file.name} is missing"):
        cbmcore.load("cub", cub_copy)


def test_a_partial_copy_and_an_unreadable_image(cub_copy):
    shutil.rmtree(cub_copy / "CUB_200_2011/images/002.Bird")
    data = cbmcore.load("cub", cub_copy)
    assert data.target.values[1] == "003.Bird"
    assert "12 of 72 rows have no image" in " ".join(data.notes)
    image = cub_copy / "CUB_200_2011/images/001.Bird/3.jpg"
    image.write_bytes(image.read_bytes()[:-300])
    with pytest.raises(UserError, match=r"1 image\(s\) can't be read.*3\.jpg"):
        assert cbmcore.load("cub", cub_copy).fingerprint


def test_cub_is_downloaded_verified_and_unpacked_once(generated, server, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "CUB.tgz", "w:gz") as archive:
        archive.add(generated("cub"), ".")
    monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cub, "URL", f"{server.url}/CUB.tgz")
    with pytest.raises(UserError, match=r"(?s)MD5 hash .* does not match.*pass its folder with --data"):
        cbmcore.load("cub")
    monkeypatch.setattr(cub, "MD5", hashlib.md5((tmp_path / "CUB.tgz").read_bytes()).hexdigest())
    server.failures = 2
    assert len(cbmcore.load("cub")) == 72
    server.failures = 100
    assert len(cbmcore.load("cub")) == 72
    monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path / "empty"))
    with pytest.raises(UserError, match=r"Get http://127.*unpack it and pass its folder with --data"):
        cbmcore.load("cub")


def test_celeba_reads_the_same_from_both_formats(generated, tmp_path):
    values = generated_data.celeba(tmp_path, kaggle=True)
    official, kaggle = cbmcore.load("celeba", generated("celeba")), cbmcore.load("celeba", tmp_path)
    assert official.fingerprint == kaggle.fingerprint
    assert np.array_equal(official.labels, values[:, 2] > 0)
    assert np.array_equal(official.concept_values, np.delete(values, 2, 1) > 0)
    leaky = cbmcore.load("celeba", tmp_path, target="arched_eyebrows", target_as_concept=True)
    assert np.array_equal(leaky.concept_values[:, 1], leaky.labels)
    assert "gives the answer away" in void_reasons(leaky)[0]


def test_lad_and_awa2_with_images(generated):
    lad = cbmcore.load("lad", generated("lad"))
    assert (len(lad), len(lad.rows("test")), lad.concepts[0].name) == (60, 18, "color: is 0 [Attr_A_000]")
    awa2 = cbmcore.load("awa2", generated("awa2"))
    assert [name.split("/")[0] for name in awa2.inputs.names[awa2.labels == 1]] == ["killer+whale"] * 12


def test_cifar_concepts_compare_each_phrase_with_its_negation(generated):
    import open_clip

    data = cbmcore.load("cifar10", generated("cifar10"), clip=str(generated("clip")))
    name = f"local-dir:{generated('clip')}"
    model, preprocess = open_clip.create_model_from_pretrained(name)
    images = torch.stack([preprocess(Image.fromarray(image)) for image in data.inputs.read(data.inputs.rows)[0]])
    texts = open_clip.get_tokenizer(name)([start + c.name for start in ("", "not ") for c in data.concepts])
    with torch.no_grad():
        plain, negated = (model.eval().encode_image(images, True) @ model.encode_text(texts, True).T).chunk(2, 1)
    assert (data.concept_values == (plain > negated).numpy()).mean() > 0.999
    assert 0 < data.concept_values.mean() < 1
    assert "model-labelled" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "options", "sizes"),
    [("shapes3d", {}, (3, 3, 4, 2, 4, 2)), ("mpi3d", {"positions": 2}, (6, 6, 2, 3, 3, 2, 2))],
)
def test_rendered_sets_keep_the_images_of_their_labels(generated, name, options, sizes):
    data = cbmcore.load(name, generated(name), **options)
    pixels = np.concatenate(list(data.inputs.read(data.inputs.rows)))[:, 0, 0].astype(int)
    factors = np.unravel_index(256 * pixels[:, 0] + pixels[:, 1], sizes)
    assert np.array_equal(data.labels, factors[4 if name == "shapes3d" else 1])
    assert len(data) * len(data.target.values) == np.prod(sizes)
    deciding = np.hstack([data.concept_values, data.nuisance_values[:, :-1]])
    assert len(np.unique(deciding, axis=0)) == len(np.unique(np.column_stack([deciding, data.labels]), axis=0))


@pytest.mark.parametrize(("source", "kept", "ceiling"), [(shapes3d, 120_000, 0.302), (mpi3d, 172_800, 0.252)])
def test_the_lookup_protocol_has_the_calculated_ceilings(source, kept, ceiling):
    values = np.indices([f.size for f in source.FACTORS]).reshape(len(source.FACTORS), -1).T
    data = lookup_dataset(source.FACTORS, values, 0, "", 64, None)
    assert len(data) == kept
    assert concept_ceiling(data, np.arange(len(data.concepts)), np.arange(kept))[-1] == pytest.approx(ceiling, abs=0.01)


def test_the_spiral_is_imbalanced():
    data = cbmcore.load("spiral")
    assert np.bincount(data.concept_values[:, 0].astype(int)).tolist() == [400, 160, 20, 20]
    assert np.array_equal(data.labels, data.concept_values[:, 0] + 2)


def test_unusual_images_load_upright_in_rgb(tmp_path):
    rotated = Image.Exif()
    rotated[0x0112] = 6
    clear = Image.new("RGBA", (4, 2), (0, 0, 0, 0))
    clear.putpixel((3, 1), (0, 0, 0, 255))
    cases = {
        "grey.png": (Image.new("L", (4, 2), 100), {}, (100, 100, 100), (4, 2)),
        "deep.png": (Image.new("I;16", (4, 2), 100 * 256), {}, (100, 100, 100), (4, 2)),
        "cmyk.tif": (Image.new("CMYK", (4, 2), (0, 255, 255, 0)), {}, (255, 0, 0), (4, 2)),
        "clear.png": (clear, {}, (255, 255, 255), (4, 2)),
        "turned.png": (Image.new("RGB", (4, 2), "blue"), {"exif": rotated}, (0, 0, 255), (2, 4)),
    }
    for name, (image, options, colour, size) in cases.items():
        image.save(tmp_path / name, **options)
        opened = open_image(tmp_path / name, Decoding((0, 2**16)))
        assert (opened.getpixel((0, 0)), opened.size) == (colour, size)


def test_a_cache_entry_is_built_once_and_never_half():
    builds = []

    def chunks(fail=False):
        builds.append(1)
        yield np.ones((2, 3))
        assert not fail
        yield np.zeros((1, 3))

    with pytest.raises(AssertionError):
        cached_rows("test/rows.npy", 3, partial(chunks, True))
    with ThreadPoolExecutor(4) as pool:
        assert [rows.sum() for rows in pool.map(lambda _: cached_rows("test/rows.npy", 3, chunks), range(4))] == [6] * 4
    assert len(builds) == 2
