"""The modules that a sentence-transformers model runs after its transformer: pooling, and any Dense or Normalize."""

import json
from pathlib import Path
from typing import Any, TypedDict

import safetensors.torch
from torch import nn

from cbmcore.config.errors import UserError

_SUPPORTED = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")
WEIGHTS_FILE = "model.safetensors"


class ModuleSpec(TypedDict):
    """One module, as plain data from which it is built without its repository."""

    kind: str
    """The name of its class in sentence-transformers."""
    config: dict[str, Any]
    path: str
    """Its folder in the repository."""


def pooling_spec(mode: str) -> ModuleSpec:
    """Describe a lone pooling module. Its width is only reported, and never used."""
    return ModuleSpec(kind="Pooling", config={"embedding_dimension": 0, "pooling_mode": mode}, path="")


def _module_class(kind: str) -> Any:
    """Return one of the library's own module classes, whatever code a repository or an export names."""
    if kind not in _SUPPORTED:
        raise UserError(f"The encoder has a module {kind}. These can be used: {', '.join(_SUPPORTED)}.")
    try:
        from sentence_transformers.sentence_transformer import modules
    except ImportError:
        raise UserError("Text needs sentence-transformers. In cbmsweep's folder, run: pip install '.[hf]'") from None
    return getattr(modules, kind)


def read_specs(folder: Path) -> list[ModuleSpec]:
    """Read a model's list of modules. A model without one gets the mean over its tokens."""
    listing = folder / "modules.json"
    if not listing.is_file():
        return [pooling_spec("mean")]
    specs = []
    for module in json.loads(listing.read_text("utf-8"))[1:]:
        kind = module["type"].rpartition(".")[2]
        path = module["path"]
        module_class = _module_class(kind)
        has_config = (folder / path / module_class.config_file_name).is_file()
        config = module_class.load_config(str(folder), subfolder=path, local_files_only=True) if has_config else {}
        specs.append(ModuleSpec(kind=kind, config=config, path=path))
    return specs


def build_modules(specs: list[ModuleSpec], folder: Path | None) -> nn.Sequential:
    """The modules, with the folder's weights if there is one. Each takes and returns a dictionary of tensors."""
    modules = nn.Sequential()
    for spec in specs:
        config = dict(spec["config"])
        if "activation_function" in config:
            config["activation_function"] = getattr(nn, config["activation_function"].rpartition(".")[2])()
        module = _module_class(spec["kind"])(**config)
        if folder and module.state_dict():
            file = folder / spec["path"] / WEIGHTS_FILE
            if not file.is_file():
                raise UserError(f"{file} is missing. Other weight files are pickles, which are never loaded.")
            module.load_state_dict(safetensors.torch.load_file(file))
        modules.append(module)
    return modules
