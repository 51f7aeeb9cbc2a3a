"""Choosing the device and the precision."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def seed_device(device: torch.device, seed: int) -> None:
    """Seed only the generators that are in use. `torch.manual_seed` spends a millisecond on absent devices."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def unusable_gpu(precision: str = "fp32") -> str | None:
    """Say why torch can't compute on this machine's GPU at this precision, and what helps. None if it can."""
    if torch.cuda.is_available():
        name = torch.cuda.get_device_name()
        major, minor = torch.cuda.get_device_capability()
        built_for = [int(re.sub(r"\D", "", architecture)) for architecture in torch.cuda.get_arch_list()]
        if built_for and 10 * major + minor < min(built_for):
            return (
                f"torch {torch.__version__} has no kernels for the {name}, of compute capability {major}.{minor}. "
                "A newer driver won't help. Take a newer GPU, or a torch that is built for CUDA 12.6."
            )
        if precision == "bf16" and not _gpu_has_bf16():
            return f"The {name} has no bf16, which fine-tuning uses by default. Add --set train.precision=fp16."
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except (AssertionError, RuntimeError) as error:  # A build without CUDA raises the former.
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        cause = str(error).splitlines()[0][:300].rstrip(".")
        return (
            f"torch {torch.__version__}, {build}, says: {cause}. Update the node's NVIDIA driver, or install a torch "
            "built for the CUDA version that nvidia-smi shows."
        )
    return None


def _gpu_has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def fine_tuning_precision(device: torch.device) -> str:
    """Return what `train.precision=auto` means for a backbone that is trained on this device."""
    if device.type != "cuda":
        return "fp32"
    return "bf16" if _gpu_has_bf16() else "fp16"


def precision_on(device: torch.device, trained_in: str) -> str:
    """Return the precision for a trained model here. Half precision is kept only on a GPU that has it."""
    if device.type != "cuda" or (trained_in == "bf16" and not _gpu_has_bf16()):
        return "fp32"
    return trained_in


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    half = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, half, enabled=precision != "fp32")


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Treat numbers under 1e-38 as 0. A confident model's gradients are full of them, and they are slow on a CPU."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
