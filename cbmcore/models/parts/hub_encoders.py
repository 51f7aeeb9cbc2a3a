"""Hugging Face image and text encoders, each with its own preprocessing and pooling.

Only safetensors are read, and no code from a repository is run. What is known of an encoder is cached, so that a run on
cached features never imports transformers.
"""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cbmcore.base.cache import cached_json, digest, file_digest
from cbmcore.base.errors import UserError
from cbmcore.data.images import Preprocessing

PREFIX = "hf:"
_FILES = ["*.json", "*.txt", "*.model", "model*.safetensors"]
_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_TEXT_POOLINGS = {"cls_token": "first", "lasttoken": "last", "max_tokens": "max", "mean_tokens": "mean"}
_MOST_TOKENS = 512  # Where neither the model nor its tokeniser gives a limit.


@dataclass(frozen=True)
class HubEncoder:
    """Enough to build the network without its repository."""

    reads: Literal["images", "text"]
    config: dict[str, Any]
    pooling: str
    """`own` is the model's pooled output, and `tower` that of one half of a model such as CLIP. `first`, `last`, `mean`
    and `max` are over tokens."""
    identity: str
    """A key of its weights and settings."""
    parameters: int
    max_tokens: int = 0


def is_on_hub(name: str) -> bool:
    return name.startswith(PREFIX) or (Path(name) / "config.json").is_file()


def local_folder(name: str) -> Path | None:
    folder = Path(name.removeprefix(PREFIX)).expanduser()
    return folder.absolute() if (folder / "config.json").is_file() else None


@cache
def _folder(name: str) -> Path:
    folder = local_folder(name) or _snapshot(name.removeprefix(PREFIX))
    if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
        raise UserError(
            f"{name} has no config.json with model.safetensors. Other weight files are pickles, which are never "
            "loaded. Convert a copy that you trust with save_pretrained, and give its folder."
        )
    return folder


def _snapshot(repository: str) -> Path:
    """The copy that is already here stays in use, so that a change upstream can't reach a study."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repository, allow_patterns=_FILES, local_files_only=True))
        if any(folder.glob("model*.safetensors")):
            return folder
    try:
        with disable_progress_bars():
            return Path(snapshot_download(repository, allow_patterns=_FILES))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{PREFIX}{repository} is no folder with a config.json, and could not be fetched from Hugging Face "
            f"({str(error).splitlines()[0][:160]}). Check the name. A gated model needs HF_TOKEN. Offline, download it "
            "elsewhere and give its folder as backbone.name."
        ) from None


@cache
def identity(name: str) -> str:
    folder = _folder(name)
    files = sorted({file for pattern in [*_FILES, "1_Pooling/*"] for file in folder.glob(pattern)})
    stamp = digest([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    return cached_json(f"backbones/{stamp}.json", lambda: digest([(file.name, file_digest(file)) for file in files]))


@contextmanager
def _transformers(name: str) -> Iterator[Any]:
    try:
        import transformers
    except ImportError:
        raise UserError(f"{name} needs transformers. In cbmsweep's folder, run: pip install '.[hf]'") from None
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except UserError:
        raise
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise UserError(
            f"{name} can't be loaded: {str(error).strip().splitlines()[0][:200]} It must be of an architecture that "
            "transformers has itself, since a repository's code is never run. See register_backbone for any other."
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _model(transformers: Any, config: dict[str, Any], folder: Path | None) -> tuple[Any, list[str]]:
    """The model, with the folder's weights if there is one, and the names of those that the folder lacks."""
    # These keys could name code or kernels to fetch.
    plain = {
        key: value for key, value in config.items() if key[0] != "_" and key not in ("auto_map", "attn_implementation")
    }
    settings = transformers.AutoConfig.for_model(**plain)
    safely = {"trust_remote_code": False, "dtype": torch.float32}
    if folder is None:
        return transformers.AutoModel.from_config(settings, **safely), []
    model, loading = transformers.AutoModel.from_pretrained(
        folder, config=settings, use_safetensors=True, use_kernels=False, output_loading_info=True, **safely
    )
    return model, sorted(loading["missing_keys"])


def _json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text("utf-8")) if file.is_file() else {}


@cache
def _facts(name: str, reads: Literal["images", "text"]) -> dict[str, Any]:
    def look_up() -> dict[str, Any]:
        folder = _folder(name)
        config = _json(folder / "config.json")
        with _transformers(name) as transformers:
            model, missing = _model(transformers, config, folder)
            is_tower = hasattr(model, "get_image_features") and hasattr(model, "get_text_features")
            own = "images" if model.main_input_name == "pixel_values" else "text"
            if model.main_input_name not in ("pixel_values", "input_ids") or (own != reads and not is_tower):
                other = "sentence-transformers/all-MiniLM-L6-v2" if reads == "text" else "facebook/dinov2-small"
                raise UserError(f"{name} is no encoder of {reads}, which the data holds. Try {PREFIX}{other}.")
            if lacking := [key for key in missing if not key.startswith("pooler.")]:
                raise UserError(f"{name} lacks {len(lacking)} of its network's weights, such as {lacking[0]}.")
            parameters = sum(parameter.numel() for parameter in model.parameters())
            encoder = HubEncoder(reads, config, "first" if missing else "own", identity(name), parameters)
            if reads == "text":
                encoder, rest = _text_facts(transformers, folder, encoder)
            else:
                rest = _image_facts(transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False))
        return {"encoder": asdict(replace(encoder, pooling="tower") if is_tower else encoder)} | rest

    return cached_json(f"backbones/{digest(identity(name), reads)}.json", look_up)


def _text_facts(transformers: Any, folder: Path, encoder: HubEncoder) -> tuple[HubEncoder, dict[str, Any]]:
    """A model without the settings of sentence-transformers gets the mean over its tokens."""
    tokeniser = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    modes = _json(folder / "1_Pooling" / "config.json")
    pooling = next((own for mode, own in _TEXT_POOLINGS.items() if modes.get(f"pooling_mode_{mode}")), "mean")
    limits = [
        _json(folder / "sentence_bert_config.json").get("max_seq_length"),
        encoder.config.get("text_config", encoder.config).get("max_position_embeddings"),
        tokeniser.model_max_length if tokeniser.model_max_length < 10**6 else None,
    ]
    max_tokens = min(filter(None, limits), default=_MOST_TOKENS)
    return replace(encoder, pooling=pooling, max_tokens=max_tokens), {"tokeniser": tokeniser.backend_tokenizer.to_str()}


def _image_facts(processor: Any) -> dict[str, Any]:
    size, crop = dict(processor.size), getattr(processor, "crop_size", None)
    stored = side = size.get("shortest_edge") or size["height"]
    squash = not size.get("shortest_edge")
    if getattr(processor, "do_center_crop", False) and crop:
        side = dict(crop)["height"]
    elif share := getattr(processor, "crop_pct", None):  # ConvNeXt's rule.
        stored, squash = (int(side / share), False) if side < 384 else (side, True)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0, 0, 0), (1, 1, 1))
    preprocessing = Preprocessing(side, stored, True, _INTERPOLATIONS[int(processor.resample)], mean, std, squash)
    return {"preprocessing": asdict(preprocessing)}


def hub_encoder(name: str, reads: Literal["images", "text"]) -> HubEncoder:
    return HubEncoder(**_facts(name, reads)["encoder"])


def own_preprocessing(name: str) -> Preprocessing:
    facts = _facts(name, "images")["preprocessing"]
    return Preprocessing(**facts | {"mean": tuple(facts["mean"]), "std": tuple(facts["std"])})


def tokeniser_of(name: str) -> str:
    """As the JSON that the tokenizers library reads."""
    return _facts(name, "text")["tokeniser"]


class Pooled(nn.Module):
    """Images [B, 3, size, size], or tokens [B, L] that are padded with −1, to features [B, width]."""

    def __init__(self, name: str, encoder: HubEncoder, load_weights: bool) -> None:
        super().__init__()
        if load_weights and identity(name) != encoder.identity:
            raise UserError(f"The files of {name} are no longer those that this run was trained with.")
        self.reads, self.pooling = encoder.reads, encoder.pooling
        with _transformers(name) as transformers:
            model, _ = _model(transformers, encoder.config, _folder(name) if load_weights else None)
        if self.pooling == "tower":
            setattr(model, "text_model" if self.reads == "images" else "vision_model", None)
        elif model.config.is_encoder_decoder:
            model = model.get_encoder()
        if self.pooling not in ("own", "tower") and getattr(model, "pooler", None) is not None:
            model.pooler = None
        self.model = model
        resizes = self.reads == "images" and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}

    def forward(self, inputs: Tensor) -> Tensor:
        if self.reads == "images":
            run = self.model.get_image_features if self.pooling == "tower" else self.model
            output = run(pixel_values=inputs, **self._options)
            pooled = None if self.pooling == "first" else getattr(output, "pooler_output", None)
            return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        mask = inputs >= 0
        run = self.model.get_text_features if self.pooling == "tower" else self.model
        output = run(input_ids=inputs.clamp(min=0).long(), attention_mask=mask.long())
        return (
            output.pooler_output if self.pooling == "tower" else _pooled(output.last_hidden_state, mask, self.pooling)
        )


def _pooled(states: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """[B, L, width] to [B, width], over the tokens in the mask [B, L]."""
    if pooling == "first":
        return states[:, 0]
    if pooling == "last":
        return states.take_along_dim(mask.sum(1)[:, None, None] - 1, 1)[:, 0]
    if pooling == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(1)
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
