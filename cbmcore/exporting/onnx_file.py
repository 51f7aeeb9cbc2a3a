"""An export as ONNX, checked against torch."""

import logging
import os
import warnings

import torch
from torch import Tensor

from cbmcore.config.errors import UserError
from cbmcore.data.texts.tokens import PADDING
from cbmcore.exporting.deployed import Deployed
from cbmcore.exporting.exporter import Export

_INPUTS = ("input", "corrections")
_OUTPUTS = ("concepts", "classes", "answer")
_TRACED_BATCH = 3
_CHECKED_BATCHES = (1, 5)


def to_onnx(export: Export) -> bytes:
    """Return an export as ONNX in float32, whatever precision the backbone was trained in."""
    try:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime
        import onnxscript  # noqa: F401  torch's exporter needs it.
    except ImportError:
        raise UserError("ONNX needs an extra. In cbmsweep's folder, run: pip install '.[onnx]'") from None
    onnxruntime.disable_telemetry_events()
    module = Deployed(export, torch.device("cpu"), "fp32").requires_grad_(False)
    refusal = f"{module.blueprint.model.name} can't be exported to ONNX"
    reason = module.network.model.no_onnx
    if reason:
        raise UserError(f"{refusal}: {reason}. Export it without --onnx.")
    try:
        data = _traced(module)
        session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
        for batch in _CHECKED_BATCHES:
            example = _example(module, batch)
            found = session.run(None, {name: tensor.numpy() for name, tensor in zip(_INPUTS, example, strict=True)})
            for theirs, ours in zip(found[:2], module(*example), strict=False):
                torch.testing.assert_close(torch.from_numpy(theirs), ours, atol=2e-3, rtol=2e-3)
    except Exception as error:  # The exporter and the runtime have no common type of error.
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise UserError(f"{refusal}: {cause}\nNothing was written. Export it without --onnx.") from None
    return data


def _traced(module: Deployed) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch = {0: torch.export.Dim.DYNAMIC}
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            _example(module, _TRACED_BATCH),
            input_names=_INPUTS,
            output_names=_OUTPUTS,
            dynamic_shapes=(batch, batch),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:  # These hold tracebacks, with this machine's paths.
        del node.metadata_props[:]
    del graph.graph.metadata_props[:]
    return graph.SerializeToString()


def _example(module: Deployed, batch: int) -> tuple[Tensor, Tensor]:
    """Draw random inputs, with a third of the concepts corrected."""
    blueprint = module.blueprint
    generator = torch.Generator().manual_seed(batch)
    if blueprint.preprocessing:
        inputs = torch.randint(256, (batch, *blueprint.preprocessing.stored, 3), generator=generator, dtype=torch.uint8)
    elif blueprint.encoder:
        inputs = torch.randint(10, (batch, blueprint.encoder.max_tokens), generator=generator, dtype=torch.int32)
        inputs[:, 3 + batch :] = PADDING
    else:
        draws = torch.randn(batch, blueprint.vector_size, generator=generator)
        inputs = module.network.vector_mean + module.network.vector_std * draws
    draws = torch.randint(6, (batch, len(blueprint.concepts)), generator=generator).float()
    return inputs, torch.where(draws < 2, draws, torch.nan)
