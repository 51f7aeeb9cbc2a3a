"""Choosing the device and the precision. This file has the one private name of torch that we use."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def seed_device(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` takes a millisecond for the kinds of device that aren't there."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def unusable_gpu() -> str | None:
    """Why torch can't compute on a GPU here, if it can't."""
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except (AssertionError, RuntimeError) as error:  # A build without CUDA raises the former.
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        return f"torch {torch.__version__}, {build}, says: {str(error).splitlines()[0][:300]}"
    return None


def resolve_precision(precision: str, device: torch.device) -> str:
    """`auto` is bf16 where the hardware computes it natively. Otherwise it is fp16 on a GPU, and fp32 on a CPU."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def precision_on(device: torch.device, trained_in: str) -> str:
    """Return the precision for a trained model here. One that the hardware would only emulate gives way to fp32."""
    is_native = trained_in == resolve_precision("auto", device) or (trained_in, device.type) == ("fp16", "cuda")
    return trained_in if is_native else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    half = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, half, enabled=precision != "fp32")


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Take numbers under 1e-38 as 0. A sure model's gradients are full of them, and each is slow on a CPU."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
