"""Tensors with a JSON header, as safetensors: the format of checkpoints and weights. No pickle is involved."""

import json
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from cbmcore.config.errors import Damaged, NewerFormat
from cbmcore.training.upgrades import FORMAT_VERSION


def tensor_file_bytes(tensors: dict[str, Tensor], header: dict[str, Any]) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {"format_version": str(FORMAT_VERSION), "header": json.dumps(header)})


def read_tensor_file(data: bytes, name: str) -> tuple[dict[str, Tensor], dict[str, Any], int]:
    """Return a file's tensors, its header and its format version."""
    try:
        tensors = safetensors.torch.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        version = int(metadata["format_version"])
        header = json.loads(metadata["header"])
    except (SafetensorError, KeyError, ValueError) as error:
        raise Damaged(f"{name} is damaged ({error}).") from None
    if version > FORMAT_VERSION:
        raise NewerFormat(f"{name} has format version {version}. Upgrade cbmsweep to read it.")
    return tensors, header, version
