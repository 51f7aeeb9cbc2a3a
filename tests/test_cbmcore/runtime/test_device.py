import pytest
import torch

from cbmcore.runtime.device import unusable_gpu


@pytest.mark.parametrize(
    ("name", "capability", "advice"),
    [("Tesla V100", (7, 0), "A newer driver won't help"), ("Tesla T4", (7, 5), "--set train.precision=fp16")],
)
def test_an_old_gpu_gets_the_advice_that_fits_it(name, capability, advice, monkeypatch):
    """The architectures are those that the installed torch was built for."""
    built_for = torch._C._cuda_getArchFlags().split() if torch.version.cuda else []
    if "sm_70" in built_for or "sm_75" not in built_for:
        pytest.skip("needs a torch built for CUDA 13")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert advice in unusable_gpu("bf16")
