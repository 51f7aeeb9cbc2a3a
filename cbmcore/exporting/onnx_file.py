"""An export as ONNX, checked against torch."""

import logging
import os
import warnings

import torch
from torch import Tensor

from cbmcore.config.errors import UserError
from cbmcore.data.texts.tokens import PADDING
from cbmcore.exporting.deployed import Deployed, Prepared
from cbmcore.exporting.exporter import Export
from cbmcore.models.encoders.joined_encoders import PRESENT, input_key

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
            found = session.run(None, {name: tensor.numpy() for name, tensor in _by_name(*example).items()})
            for theirs, ours in zip(found[:2], module(*example), strict=False):
                torch.testing.assert_close(torch.from_numpy(theirs), ours, atol=2e-3, rtol=2e-3)
    except Exception as error:  # The exporter and the runtime have no common type of error.
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise UserError(f"{refusal}: {cause}\nNothing was written. Export it without --onnx.") from None
    return data


def _traced(module: Deployed) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch = {0: torch.export.Dim.DYNAMIC}
    inputs, corrections = _example(module, _TRACED_BATCH)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (inputs, corrections),
            input_names=list(_by_name(inputs, corrections)),
            output_names=_OUTPUTS,
            dynamic_shapes=(dict.fromkeys(inputs, batch) if isinstance(inputs, dict) else batch, batch),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:  # These hold tracebacks, with this machine's paths.
        del node.metadata_props[:]
    del graph.graph.metadata_props[:]
    return graph.SerializeToString()


def _by_name(inputs: Prepared, corrections: Tensor) -> dict[str, Tensor]:
    return (inputs if isinstance(inputs, dict) else {"input": inputs}) | {"corrections": corrections}


def _example(module: Deployed, batch: int) -> tuple[Prepared, Tensor]:
    """Draw random inputs, with a third of the concepts corrected."""
    blueprint = module.blueprint
    generator = torch.Generator().manual_seed(batch)
    inputs = {}
    for place, part in enumerate(blueprint.each_input):
        if part.preprocessing:
            drawn = torch.randint(256, (batch, *part.preprocessing.stored, 3), generator=generator, dtype=torch.uint8)
        elif part.encoder:
            drawn = torch.randint(10, (batch, part.encoder.max_tokens), generator=generator, dtype=torch.int32)
            drawn[:, 3 + batch :] = PADDING
        else:  # The features are the last of a case's inputs.
            mean = module.network.vector_mean[-part.vector_size :]
            std = module.network.vector_std[-part.vector_size :]
            drawn = mean + std * torch.randn(batch, part.vector_size, generator=generator)
        inputs[input_key(place)] = drawn
    draws = torch.randint(6, (batch, len(blueprint.concepts)), generator=generator).float()
    corrections = torch.where(draws < 2, draws, torch.nan)
    if not blueprint.parts:
        return inputs[input_key(0)], corrections
    is_present = torch.ones(batch, len(blueprint.parts), dtype=torch.bool)
    is_present[-1] = torch.tensor([not part.gaps or part.reads == "features" for part in blueprint.parts])
    return inputs | {PRESENT: is_present}, corrections
