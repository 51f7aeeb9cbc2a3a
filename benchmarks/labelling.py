"""The labelling page: a pile of 50,000 images, 112 concepts and 200 classes, and five people at once.

The images are generated, and the model is `evidence` on a frozen ResNet-18, which scores the pile all the while. Each
person answers every half second, which is about as fast as the page allows. Times are the client's, over loopback.
"""

import json
import random
import re
import secrets
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

import cbmcore
from benchmarks.harness.measuring import CBMSWEEP

PILE = 50_000
PEOPLE = 5
CLASSES = 200
CONCEPTS = 112
TRAINING_IMAGES = 1000


def _write_images(folder: Path, count: int, rng: np.random.Generator) -> None:
    folder.mkdir()
    for number in range(count):
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(folder / f"{number}.jpg")


def _export(scratch: Path, rng: np.random.Generator) -> Path:
    _write_images(scratch / "train", TRAINING_IMAGES, rng)
    classes = np.arange(TRAINING_IMAGES) % CLASSES
    table = pd.DataFrame(rng.integers(2, size=(CLASSES, CONCEPTS))[classes]).add_prefix("concept ")
    table["label"] = [f"class {number}" for number in classes]
    table["image"] = [f"train/{number}.jpg" for number in table.index]
    table.to_csv(scratch / "train.csv", index=False)
    config = {"data.name": "table", "model.name": "evidence", "train.epochs": 2}
    config |= {"backbone.name": "resnet18.a1_in1k", "backbone.frozen": True, "backbone.image_size": 128}
    return cbmcore.export(cbmcore.train(config, scratch / "train.csv"), scratch / "model")


def _label(port: int, name: str) -> dict[str, list[float]]:
    """Label ten samples with five answers each, and return the seconds of each request by its route."""
    connection = HTTPConnection("127.0.0.1", port)
    times: dict[str, list[float]] = {"move": [], "answer": []}
    pace = random.Random(name)

    def post(route: str, **body: object) -> dict[str, Any]:
        time.sleep(pace.uniform(0.25, 0.75))
        started = time.perf_counter()
        connection.request("POST", f"/api/{route}", json.dumps(body | {"rater": name}).encode())
        reply = json.load(connection.getresponse())
        times[route].append(time.perf_counter() - started)
        assert "error" not in reply, reply
        return reply

    key = None
    for _ in range(10):
        case = post("move", start=key, to="next")["case"]
        key = case["key"]
        for column, value in (*((column, "yes") for column in case["order"][:4]), ("label", "class 1")):
            post("answer", sample=key, column=column, value=value, token=secrets.token_hex())
    return times


def run(scratch: Path) -> Iterator[str]:
    rng = np.random.default_rng(0)
    model = _export(scratch, rng)
    _write_images(scratch / "pile", PILE, rng)
    flags = ["--data", str(scratch / "pile"), "--labels", str(scratch / "labels.csv"), "--port", "0"]
    started = time.perf_counter()
    with subprocess.Popen([*CBMSWEEP, "serve", str(model), *flags], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            port = int(re.findall(r":(\d+)", server.stdout.readline())[0])
            yield f"from the command to an open page, with {PILE:,} images: {time.perf_counter() - started:.1f} s"
            with ThreadPoolExecutor(PEOPLE) as pool:
                people = list(pool.map(_label, [port] * PEOPLE, map(str, range(PEOPLE))))
        finally:
            server.kill()
    for route in ("answer", "move"):
        median, slow = 1000 * np.percentile([seconds for times in people for seconds in times[route]], [50, 95])
        yield f"{route}, with {PEOPLE} people at once: {median:.0f} ms, and {slow:.0f} ms at the 95th percentile"
