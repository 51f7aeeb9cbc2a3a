"""Small datasets in the real file formats, with the real files' quirks."""

import json

import h5py
import numpy as np
import safetensors.torch
import torch
from PIL import Image


def _image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.random.default_rng(seed).integers(256, size=(30, 36, 3), dtype=np.uint8))
    (image.convert("L") if seed % 7 == 0 else image).save(path)


def _lines(path, lines, end="\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}{end}" for line in lines).encode())


def cub(folder, classes=6, each=12):
    rng, root, ids = np.random.default_rng(0), folder / "CUB_200_2011", range(classes * each)
    matrix = rng.random((classes, 312)) * 100
    _lines(folder / "attributes.txt", (f"{j + 1} has_part{j // 11}::value_({j})" for j in range(312)))
    _lines(root / "classes.txt", (f"{c + 1} {c + 1:03}.Bird" for c in range(classes)))
    _lines(root / "images.txt", (f"{i + 1} {i // each + 1:03}.Bird/{i}.jpg" for i in ids))
    _lines(root / "image_class_labels.txt", (f"{i + 1} {i // each + 1}" for i in ids))
    _lines(root / "train_test_split.txt", (f"{i + 1} {int(i % each < 8)}" for i in ids))
    _lines(root / "attributes/class_attribute_labels_continuous.txt", (" ".join(map(str, row)) for row in matrix))
    for i in ids:
        _image(root / f"images/{i // each + 1:03}.Bird/{i}.jpg", i)


def wbcatt(folder, each=8):
    rng, number = np.random.default_rng(0), 0
    for split in ("train", "val", "test"):
        lines = ["img_name,label," + ",".join(f"attribute_{j}" for j in range(11)) + ",path"]
        for label in ["Basophil", "Monocyte", "Neutrophil"] * each:
            number = number + 1
            path = f"PBC/{number}.jpg"
            _image(folder / path, number)
            lines.append(",".join([f"{number}.jpg", label, *rng.choice(["small", "big"], 11), path]))
        _lines(folder / f"pbc_attr_v1_{split}.csv", lines)


def celeba(folder, rows=60, kaggle=False):
    values = np.random.default_rng(0).choice([-1, 1], (rows, 40))
    names = ["5_o_Clock_Shadow", "Arched_Eyebrows", "Attractive", *(f"Attribute_{j}" for j in range(37))]
    files, parts = [f"{i + 1:06}.jpg" for i in range(rows)], np.digitize(range(rows), [rows * 0.6, rows * 0.8])
    if kaggle:
        body = (",".join([file, *map(str, row)]) for file, row in zip(files, values, strict=True))
        _lines(folder / "list_attr_celeba.csv", [",".join(["image_id", *names]), *body])
        _lines(folder / "list_eval_partition.csv", ["image_id,partition", *map("{},{}".format, files, parts)])
    else:
        body = (file + "".join(f"{v:3}" for v in row) for file, row in zip(files, values, strict=True))
        _lines(folder / "list_attr_celeba.txt", ["202599", " ".join(names) + " ", *body], "\r\n")
        _lines(folder / "list_eval_partition.txt", map("{} {}".format, files, parts))
    for i, file in enumerate(files):
        _image(folder / "img_align_celeba" / ("img_align_celeba" if kaggle else "") / file, i)
    return values


def lad(folder, classes=6, each=10):
    rng, root, ids = np.random.default_rng(0), folder / "LAD_annotations", range(classes * each)
    _lines(root / "attribute_list.txt", (f"Attr_A_{j:03}, color: is {j % 320}, 颜色" for j in range(359)), "\r\n")
    _lines(root / "label_list.txt", (f"Label_A_{c:02}, animal {c}, 狗" for c in range(classes)), "\r\n")
    means = (f"Label_A_{c:02}, [  {'  '.join(f'{v:.2f}' for v in rng.random(359))}]" for c in range(classes))
    _lines(root / "attributes_per_class.txt", means)
    _lines(
        root / "images.txt",
        (f"{i:06}, Label_A_{i // each:02}, [81, 2, 6, 16], images/A_{i // each}/{i}, a.jpg" for i in ids),
        "\r\n",
    )
    train, test = ([f"{i:06}" for i in ids if (i % each < 7) == side] for side in (True, False))
    _lines(root / "split_supervisedlearning.txt", ["train+val:", *train, "test:", *test], "\r\n")
    for i in ids:
        _image(folder / f"images/A_{i // each}/{i}, a.jpg", i)


def awa2(folder):
    root, names = folder / "Animals_with_Attributes2", ["zebra", "killer+whale", "antelope", "grizzly+bear"]
    _lines(root / "classes.txt", (f"{i + 1:6}\t{name}" for i, name in enumerate(names)))
    _lines(root / "predicates.txt", (f"{j + 1:6}\tattribute{j}" for j in range(85)))
    _lines(
        root / "predicate-matrix-binary.txt",
        (" ".join(map(str, r)) for r in np.random.default_rng(0).integers(2, size=(4, 85))),
    )
    for i in range(48):
        _image(root / f"JPEGImages/{names[i % 4]}/{i}.jpg", i)


def clip(folder):
    """A tiny CLIP with random weights, in open_clip's folder format."""
    import open_clip

    config = {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 16, "layers": 1, "width": 64, "patch_size": 8},
        "text_cfg": {"context_length": 12, "vocab_size": 49408, "width": 8, "heads": 1, "layers": 1},
    }
    torch.manual_seed(0)
    safetensors.torch.save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))


def cifar10(folder):
    rng = np.random.default_rng(0)
    (folder / "cifar-10-batches-bin").mkdir()
    for name in [*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin"]:
        pixels = (rng.integers(200, size=(20, 3, 1)) + rng.integers(56, size=(20, 3, 1024))).reshape(20, -1)
        np.column_stack([np.arange(20) % 10, pixels]).astype(np.uint8).tofile(folder / "cifar-10-batches-bin" / name)
    (folder / "cifar10_filtered.txt").write_text("\n".join(f"a thing {j}" for j in range(143)))


def _numbered(count):
    """Images whose first two bytes give their position."""
    images = np.zeros((count, 64, 64, 3), np.uint8)
    images[..., 0], images[..., 1] = (v[:, None, None] for v in np.divmod(np.arange(count), 256))
    return images


def shapes3d(folder, sizes=(3, 3, 4, 2, 4, 2)):
    labels = np.indices(sizes).reshape(6, -1).T * [0.1, 0.1, 0.1, 0.07, 1, 4.3] + [0, 0, 0, 0.75, 0, -30]
    with h5py.File(folder / "3dshapes.h5", "w") as file:
        file["labels"] = labels
        file.create_dataset("images", data=_numbered(len(labels)), compression="gzip")


def mpi3d(folder, positions=2):
    np.savez_compressed(folder / "mpi3d_real.npz", images=_numbered(648 * positions**2))


WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "food", "service", "the", "was", "and"]
_TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def bert(folder):
    """A tiny text encoder with random weights, in Hugging Face's format. It takes 12 tokens."""
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=12, **_TINY)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}).save_pretrained(folder)


def dinov2(folder):
    import transformers

    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=16, patch_size=8, **_TINY)).save_pretrained(folder)
    processor = transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size={"height": 16, "width": 16})
    processor.save_pretrained(folder)


def vit(folder):
    """A classifier's checkpoint, which has no pooler. Its images are stretched, not cropped."""
    import transformers

    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, **_TINY)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)


def reviews(folder, rows=240):
    """The label counts what was good. Every tenth text is too long for `bert`."""
    food, service = np.random.default_rng(0).integers(2, size=(2, rows))
    words = np.array(["bad", "good"])
    lines = [
        f"{words[f]} food and the service was {words[s]}{' and' * 9 * (i % 10 == 0)} n{i},{f},{s},stars {f + s}"
        for i, (f, s) in enumerate(zip(food, service, strict=True))
    ]
    _lines(folder / "reviews.csv", ["review,food,service,label", *lines])
