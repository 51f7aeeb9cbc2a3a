"""Time and memory on large inputs, all generated in their real shape."""

import cProfile
import os
import pstats
import zipfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv

import cbmcore
from benchmarks.harness.measuring import CBMSWEEP, call, process, seconds
from cbmcore import Dataset, Variable, Vectors
from cbmcore.data.checks.copies import with_conflicts_settled, with_copies_together
from cbmcore.data.checks.leaks import refuse_giveaways, void_reasons
from cbmcore.data.splits import refuse_broken_groups
from cbmcore.data.statistics.ordering import mrmr
from cbmcore.data.tables.unassigned import likely_role
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.training.features import network_inputs
from sweeps.cli.inspection import describe_dataset

_CHECKS = (
    with_copies_together,
    with_conflicts_settled,
    likely_role,
    refuse_broken_groups,
    refuse_giveaways,
    void_reasons,
)


def prepare(name: str, folder: str) -> None:
    os.environ["CBMSWEEP_CACHE"] = f"{folder}/cache"
    inputs = cbmcore.load(name, folder).inputs
    print(len(network_inputs(inputs, Pipeline.of(BackboneConfig(name="resnet20", frozen=False), inputs))))


def _ranking() -> str:
    rng = np.random.default_rng(0)
    labels = rng.integers(230, size=200_000)
    concepts = tuple(Variable(f"c{j}") for j in range(359))
    values = (rng.random((230, 359)) < 0.2)[labels]
    data = Dataset(
        Vectors(np.zeros((len(labels), 1))), concepts, values, Variable.numbered("y", 230), labels, 0 * labels
    )
    return f"mRMR of 359 concepts by 200,000 rows: {seconds(lambda: mrmr(data, np.arange(len(data)))):.1f} s"


def _table(scratch: Path) -> Iterator[str]:
    rng = np.random.default_rng(0)
    labels = rng.integers(100, size=1_000_000)
    columns = {
        f"c{j}": ((rng.random(100) < 0.3)[labels] ^ (rng.random(len(labels)) < 0.05)).astype("i1") for j in range(100)
    }
    ids = np.char.add("img", np.arange(len(labels)).astype(str))
    pyarrow.csv.write_csv(pa.table({"id": ids, "feature:0": rng.random(len(labels))} | columns), scratch / "table.csv")
    cases = pa.table({"id": ids, "label": labels, "patient": rng.integers(250_000, size=len(labels))})
    pyarrow.csv.write_csv(cases.take(rng.permutation(len(labels))), scratch / "cases.csv")
    description = "table: table.csv\njoin: [{table: cases.csv, key: id}]\ntarget: label\ngroup: patient\n"
    (scratch / "dataset.yaml").write_text(description)
    for command in ("describe", "rank"):
        time, memory, _ = process(*CBMSWEEP, command, "--data", scratch / "dataset.yaml")
        yield f"{command} of a million rows by 100 concepts, with a join and groups: {time:.0f} s, {memory:.2f} GB"
    yield f"the checks for copies, subjects and leaks: {call(share_of_checks, scratch)[2].split()[-1]} of `describe`"


def share_of_checks(folder: str) -> None:
    with cProfile.Profile() as profile:
        whole = seconds(lambda: describe_dataset("table", Path(folder) / "dataset.yaml", {}))
    functions = pstats.Stats(profile).get_stats_profile().func_profiles
    print(f"{sum(functions[check.__name__].cumtime for check in _CHECKS if check.__name__ in functions) / whole:.1%}")


def _rendered(scratch: Path) -> Iterator[str]:
    with h5py.File(scratch / "3dshapes.h5", "w") as file:
        file["labels"] = np.indices((10, 10, 10, 8, 4, 15)).reshape(6, -1).T / 10
        file.create_dataset(
            "images", (480_000, 64, 64, 3), "u1", chunks=(15000, 4, 4, 1), compression="gzip", fillvalue=7
        )
    with (
        zipfile.ZipFile(scratch / "mpi3d_real.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("images.npy", "w", force_zip64=True) as stream,
    ):
        np.lib.format.write_array_header_1_0(
            stream, {"descr": "|u1", "fortran_order": False, "shape": (1_036_800, 64, 64, 3)}
        )
        for _ in range(648):
            stream.write(bytes(1600 * 64 * 64 * 3))
    for name in ("shapes3d", "mpi3d"):
        time, memory, output = call(prepare, name, scratch)
        yield f"preparing {name}, {int(output):,} images kept: {time:.0f} s, {memory:.2f} GB"


def run(scratch: Path) -> Iterator[str]:
    yield _ranking()
    yield from _table(scratch)
    yield from _rendered(scratch)
