"""Hugging Face image and text encoders, each with its own preprocessing and pooling.

Only safetensors are read, and no code from a repository is run. What is known of an encoder is cached, so that a run on
cached features never imports transformers.
"""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn

from cbmcore.config.digests import digest, file_digest, file_stamp
from cbmcore.config.errors import Unavailable, UserError
from cbmcore.data.images.inputs import Fit
from cbmcore.data.images.preprocessing import Preprocessing
from cbmcore.models.encoders.inner_layers import LayerLayout
from cbmcore.models.encoders.sentence_modules import WEIGHTS_FILE, ModuleSpec, build_modules, read_specs
from cbmcore.runtime.cache import cached_json

PREFIX = "hf:"
_FILES = ["*.json", "*.txt", "*.model", "model*.safetensors"]
_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_MODULE_WEIGHTS = f"[0-9]_*/{WEIGHTS_FILE}"
_MOST_TOKENS = 512  # Where neither the model nor its tokeniser gives a limit.
_FACTS_VERSION = 2


@dataclass(frozen=True)
class HubEncoder:
    """A Hugging Face encoder, as enough plain data to build the network without its repository."""

    reads: Literal["images", "text"]
    config: dict[str, Any]
    pooling: str
    """`own` is the model's pooled output, and `tower` that of one half of a model such as CLIP. `first` is the first
    token, and `modules` leaves the pooling to those."""
    identity: str
    """A key of its weights and settings."""
    parameters: int
    max_tokens: int = 0
    modules: list[ModuleSpec] = field(default_factory=list)
    prompt: str = ""
    """What stands before every text."""
    prompt_tokens: int = 0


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
    """Return a repository's local copy, or download it.

    A copy is never updated, so that a study can't change under it.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    wanted = [*_FILES, _MODULE_WEIGHTS]
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repository, allow_patterns=wanted, local_files_only=True))
        has_modules = all((module / WEIGHTS_FILE).is_file() for module in folder.glob("[0-9]_Dense"))
        if any(folder.glob("model*.safetensors")) and has_modules:
            return folder
    try:
        with disable_progress_bars():
            return Path(snapshot_download(repository, allow_patterns=wanted))
    except (OSError, ValueError) as error:
        raise Unavailable(
            f"{PREFIX}{repository} is no folder with a config.json, and could not be fetched from Hugging Face "
            f"({str(error).splitlines()[0][:160]}). Check the name. A gated model needs HF_TOKEN. Offline, download it "
            "elsewhere and give its folder as backbone.name."
        ) from None


@cache
def _key_of_files(name: str, *patterns: str) -> str:
    """Hash the encoder's files that match the patterns. The result is empty if there are none."""
    files = sorted({file for pattern in patterns for file in _folder(name).glob(pattern)})
    if not files:
        return ""
    stamp = digest([file_stamp(file) for file in files])
    return cached_json(f"backbones/{stamp}.json", lambda: digest([(file.name, file_digest(file)) for file in files]))


def identity(name: str) -> str:
    return _key_of_files(name, *_FILES, "1_Pooling/*")


def keys_of_files(name: str) -> dict[str, str]:
    """Return the hashes that stand for the encoder in a run id."""
    later_modules = _key_of_files(name, "[2-9]_*/*")
    return {"name": PREFIX + identity(name)} | ({"modules": later_modules} if later_modules else {})


@contextmanager
def _transformers(name: str) -> Iterator[Any]:
    try:
        import transformers
    except ImportError:
        raise UserError(f"{name} needs transformers. In cbmsweep's folder, run: pip install '.[hf]'") from None
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except UserError:
        raise
    except (OSError, ValueError, KeyError, ImportError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"{name} can't be loaded: {str(error).strip().splitlines()[0][:200]} It must be of an architecture that "
            "transformers has itself, since a repository's code is never run. See register_backbone for any other."
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _model(transformers: Any, config: dict[str, Any], folder: Path | None) -> tuple[Any, list[str]]:
    """Build the model, with the folder's weights if there is one.

    Also return the names of the weights that it lacks.
    """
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
            main_input = "images" if model.main_input_name == "pixel_values" else "text"
            if model.main_input_name not in ("pixel_values", "input_ids") or (main_input != reads and not is_tower):
                other = "sentence-transformers/all-MiniLM-L6-v2" if reads == "text" else "facebook/dinov2-small"
                raise UserError(f"{name} is no encoder of {reads}, which the data holds. Try {PREFIX}{other}.")
            lacking = [key for key in missing if not key.startswith("pooler.")]
            if lacking:
                raise UserError(f"{name} lacks {len(lacking)} of its network's weights, such as {lacking[0]}.")
            parameters = sum(parameter.numel() for parameter in model.parameters())
            encoder = HubEncoder(reads, config, "first" if missing else "own", identity(name), parameters)
            if reads == "text":
                encoder, rest = _text_facts(transformers, folder, encoder)
            else:
                processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
                rest = _image_facts(name, processor)
        return {"encoder": asdict(replace(encoder, pooling="tower", modules=[]) if is_tower else encoder)} | rest

    return cached_json(f"backbones/{digest(keys_of_files(name), reads, _FACTS_VERSION)}.json", look_up)


def _text_facts(transformers: Any, folder: Path, encoder: HubEncoder) -> tuple[HubEncoder, dict[str, Any]]:
    from tokenizers import normalizers

    tokeniser = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    backend = tokeniser.backend_tokenizer
    settings = _json(folder / "sentence_bert_config.json")
    if settings.get("do_lower_case"):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    limits = [
        settings.get("max_seq_length"),
        encoder.config.get("text_config", encoder.config).get("max_position_embeddings"),
        tokeniser.model_max_length if tokeniser.model_max_length < 10**6 else None,
    ]
    prompts = _json(folder / "config_sentence_transformers.json")
    prompt = prompts.get("prompts", {}).get(prompts.get("default_prompt_name")) or ""
    prompt_ids = tokeniser(prompt)["input_ids"] if prompt else []
    encoder = replace(
        encoder,
        pooling="modules",
        max_tokens=min(filter(None, limits), default=_MOST_TOKENS),
        modules=read_specs(folder),
        prompt=prompt,
        prompt_tokens=len(prompt_ids) - any(token in tokeniser.all_special_ids for token in prompt_ids[-1:]),
    )
    return encoder, {"tokeniser": backend.to_str()}


def _image_facts(name: str, processor: Any) -> dict[str, Any]:
    size = dict(processor.size)
    crop = getattr(processor, "crop_size", None)
    edge = size.get("shortest_edge")
    fit: Fit = "crop" if edge else "stretch"
    resized = (edge, edge) if edge else (size["height"], size["width"])
    seen = resized
    share = getattr(processor, "crop_pct", None)
    if getattr(processor, "do_center_crop", False) and crop:
        seen = dict(crop)["height"], dict(crop)["width"]
    elif share and seen[0] < 384:  # ConvNeXt crops below this size, and stretches from it on.
        side = int(seen[0] / share)
        resized = side, side
        fit = "crop"
    elif share:
        fit = "stretch"
    # Our statistics are for pixels from 0 to 1.
    scale = round(255 * (processor.rescale_factor if processor.do_rescale else 1), 9)
    statistics = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0, 1)
    mean, std = (tuple((np.broadcast_to(values, 3) / scale).tolist()) for values in statistics)
    preprocessing = Preprocessing(seen, resized, True, _INTERPOLATIONS[int(processor.resample)], mean, std, fit)
    _require_same_pixels(name, processor, preprocessing)
    return {"preprocessing": asdict(preprocessing)}


def _require_same_pixels(name: str, processor: Any, preprocessing: Preprocessing) -> None:
    """Refuse a processor with steps that we don't take, such as another order of the colours."""
    ramp = Image.linear_gradient("L")
    image = Image.merge("RGB", [ramp, ramp.rotate(90), ramp.rotate(180)])
    theirs = processor(image, return_tensors="pt")["pixel_values"]
    ours = preprocessing(torch.tensor(preprocessing.decode(image))[None])
    if theirs.shape != ours.shape or (theirs - ours).abs().mean() > 0.1 * theirs.std():
        raise UserError(
            f"{name} prepares its images with steps that cbmsweep doesn't take ({type(processor).__name__}). Wrap it "
            "in a module that takes them, with register_backbone."
        )


def hub_encoder(name: str, reads: Literal["images", "text"]) -> HubEncoder:
    return HubEncoder(**_facts(name, reads)["encoder"])


def depth_of(name: str, encoder: HubEncoder) -> int:
    """Return how many layers an encoder has."""

    def count() -> int:
        with torch.device("meta"):
            return len(LayerLayout.of_transformers(Pooled(name, encoder, load_weights=False)).modules)

    return cached_json(f"backbones/{digest(encoder.identity, encoder.reads, 'depth')}.json", count)


def usual_preprocessing(name: str) -> Preprocessing:
    return Preprocessing.from_json(_facts(name, "images")["preprocessing"])


def tokeniser_of(name: str) -> str:
    """Return an encoder's tokeniser, as the JSON that the tokenizers library reads."""
    return _facts(name, "text")["tokeniser"]


class Pooled(nn.Module):
    """The network from images [B, 3, H, W], or tokens [B, L] that are padded with −1, to features [B, width]."""

    def __init__(self, name: str, encoder: HubEncoder, load_weights: bool) -> None:
        super().__init__()
        if load_weights and identity(name) != encoder.identity:
            raise UserError(f"The files of {name} are no longer those that this run was trained with.")
        self.reads = encoder.reads
        self.pooling = encoder.pooling
        self._prompt_tokens = encoder.prompt_tokens
        with _transformers(name) as transformers:
            folder = _folder(name) if load_weights else None
            model, _ = _model(transformers, encoder.config, folder)
            self.modules_after = build_modules(encoder.modules, folder)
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
        if self.pooling == "tower":
            return output.pooler_output
        tokens = {"token_embeddings": output.last_hidden_state, "attention_mask": mask.long()}
        return self.modules_after(tokens | {"prompt_length": self._prompt_tokens})["sentence_embedding"]
