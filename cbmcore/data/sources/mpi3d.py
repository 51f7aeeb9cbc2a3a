"""MPI3D-real (Gondal et al., 2019), filtered as in the Minimal CBM paper."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from cbmcore.config.digests import digest
from cbmcore.data.dataset import Dataset
from cbmcore.data.files import damaged, locate
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.data.sources.download import download
from cbmcore.data.sources.factors import Factor, lookup_dataset, pick_rows
from cbmcore.runtime.arrays import Array

URL = "https://huggingface.co/datasets/waleedgondal/mpi3d/resolve/main/mpi3d_real.npz"
FACTORS = (
    Factor("colour", 6, "concept"),
    Factor("shape", 6, "target"),
    Factor("size", 2, "concept"),
    Factor("camera_height", 3, "concept"),
    Factor("background", 3, "concept"),
    Factor("horizontal", 40, "task nuisance"),
    Factor("vertical", 40, "unrelated nuisance"),
)
_IMAGE = (64, 64, 3)


@register_dataset("mpi3d")
class Mpi3D(DataSource):
    """The dataset `mpi3d`: photos of a robot arm that holds an object."""

    positions: int = 40
    """Positions along each axis in the file: 40 in the real one, fewer in a thinned copy."""

    def origin(self) -> str:
        return "MPI3D (Gondal et al., 2019)."

    def read(self, path: Path | None) -> Dataset:
        path = path or download("mpi3d", URL, unpack=False)
        file = path if path.is_file() else locate(path, "mpi3d_real.npz", source=URL)
        factors = FACTORS[:-2] + tuple(Factor(f.name, self.positions, f.role) for f in FACTORS[-2:])
        values = np.indices([f.size for f in factors], np.int16).reshape(len(factors), -1).T

        def read(rows: Array) -> Iterator[Array]:
            with _images(file, len(values)) as (stream, _):

                def block(start: int, stop: int) -> Array:
                    raw = stream.read((stop - start) * int(np.prod(_IMAGE)))
                    return np.frombuffer(raw, np.uint8).reshape(stop - start, *_IMAGE)

                yield from pick_rows(rows, len(values), block)

        with _images(file, len(values)) as (_, checksum):
            return lookup_dataset(factors, values, self.subset_seed, digest(checksum, len(values)), 64, read)


@contextmanager
def _images(file: Path, count: int) -> Iterator[tuple[IO[bytes], int]]:
    """Open the stream of pixels, and give its CRC. `numpy.load` would inflate all 12.7 GB at once."""
    try:
        with zipfile.ZipFile(file) as archive, archive.open("images.npy") as stream:
            np.lib.format.read_magic(stream)
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
            if (shape[-3:], np.prod(shape[:-3]), fortran, dtype) != (_IMAGE, count, False, np.uint8):
                raise ValueError(f"its images are {dtype} {shape}, not uint8 {(count, *_IMAGE)}")
            yield stream, archive.getinfo("images.npy").CRC
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError) as error:
        raise damaged(file, str(error)) from None
