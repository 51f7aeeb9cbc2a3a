"""A pretend GPU. Tensors stay on the CPU and keep their values, but a tagged storage reports `cuda:0` and obeys CUDA's
rules: no mixing with CPU tensors, no NumPy, no CPU generator. Waits for the GPU are counted by their line."""

import sys
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from cbmcore.runtime import device

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_WAITS = {
    "item", "tolist", "cpu", "nonzero", "bincount", "unique", "equal", "__bool__", "__int__", "__float__", "__index__",
}  # fmt: skip
_FOLLOW_FIRST = {"view_as", "expand_as", "reshape_as", "copy_"}
_MAY_MIX = {*_FOLLOW_FIRST, "_has_compatible_shallow_copy_type", "__set__"}


def _storage(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def on_gpu(tensor):
    return getattr(_storage(tensor), "pretend", False)


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.syncs = Counter()

    def _note_sync(self):
        frame = sys._getframe()
        while frame and "/cbmcore/" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame:
            self.syncs[f"{frame.f_code.co_filename.rpartition('/cbmcore/')[2]}:{frame.f_lineno}"] += 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            name = function.__self__.__name__
            if name in ("device", "is_cuda", "is_cpu") and on_gpu(args[0]):
                return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        if name == "_parse_to":
            return function(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        gpu = any(map(on_gpu, tensors))
        if gpu and name in _WAITS:
            self._note_sync()
        if gpu and name in ("numpy", "__array__", "pin_memory"):
            raise TypeError(f"{name} of a cuda:0 tensor")
        if name == "pin_memory":
            return args[0].clone()
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)

        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(*args)
        elif gpu and name not in _MAY_MIX and any(t.ndim and not on_gpu(t) for t in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {name}")
        if name in ("__getitem__", "__setitem__", *_FOLLOW_FIRST):
            gpu = on_gpu(args[0])
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
            if gpu and name in ("tensor", "as_tensor"):  # A blocking copy from the host.
                self._note_sync()
        if gpu and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        result = function(*args, **kwargs)
        for tensor in _tensors(result) if gpu else ():
            _storage(tensor).pretend = True
        return result

    def _check_indexing(self, indexed, index, assigned=None):
        """A GPU tensor takes CPU indices, but not the other way round. Assigning to a slice may cross devices."""
        indices = _tensors(index)
        if not on_gpu(indexed) and any(on_gpu(i) and i.ndim for i in indices):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if on_gpu(indexed) and any(not on_gpu(i) or i.dtype == torch.bool for i in indices):
            self._note_sync()
        if indices and isinstance(assigned, Tensor) and assigned.ndim and on_gpu(assigned) != on_gpu(indexed):
            raise RuntimeError("Expected all tensors to be on the same device in an indexed assignment")

    def _move(self, name, tensor, *args, **kwargs):
        given = [*args, *kwargs.values()]
        places = [GPU if on_gpu(v) else CPU for v in given if isinstance(v, Tensor)]
        places += [torch.device(v) for v in given if isinstance(v, str | torch.device)]
        gpu = name == "cuda" or (name == "to" and (places[0].type == "cuda" if places else on_gpu(tensor)))
        if gpu != on_gpu(tensor) and name != "cpu" and not kwargs.get("non_blocking"):
            self._note_sync()
        args, kwargs = tree_map(lambda v: CPU if isinstance(v, str | torch.device) else v, (args, kwargs))
        moved = tensor.to(*args, **kwargs) if name == "to" else tensor
        if gpu != on_gpu(tensor) and moved is tensor:
            moved = tensor.clone()
        _storage(moved).pretend = gpu
        return moved


@contextmanager
def best_device(chosen):
    """cbmcore takes this for its best device."""
    real = device.best_device
    users = [m for name, m in sys.modules.items() if name.startswith("cbmcore") and vars(m).get("best_device") is real]
    with ExitStack() as stack:
        for module in users:
            stack.enter_context(mock.patch.object(module, "best_device", return_value=chosen))
        yield


@contextmanager
def pretend_gpu():
    """CUDA's autocast is played by the CPU's. Yields the count of syncs."""
    autocast = torch.autocast
    with (
        best_device(GPU),
        mock.patch("torch.cuda.is_bf16_supported", return_value=True),
        mock.patch("torch.cuda.get_rng_state", side_effect=lambda device: torch.get_rng_state()),
        mock.patch("torch.cuda.set_rng_state", lambda state, device: torch.set_rng_state(state)),
        mock.patch("torch.autocast", lambda kind, *args, **kwargs: autocast("cpu", *args, **kwargs)),
        PretendGpu() as mode,
    ):
        yield mode.syncs


@contextmanager
def real_gpu():
    """Yields the same count, from CUDA's own warnings. TF32 is off, so that results compare with the CPU's."""
    syncs = Counter()

    def count(message, category, filename, lineno, *rest):
        if "synchronizing" in str(message):
            syncs[f"{filename}:{lineno}"] += 1

    with warnings.catch_warnings(action="always"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.showwarning = count
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode("default")
