"""Image-phrase similarities from a CLIP model, through open_clip. Computed once and cached."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbmcore.config.digests import digest, file_digest
from cbmcore.config.errors import Unavailable, UserError
from cbmcore.data.files import read_lines
from cbmcore.data.images.inputs import Fit, ImageArray, ImageFiles
from cbmcore.data.images.pixels import pil_chunks
from cbmcore.data.images.preprocessing import Preprocessing
from cbmcore.data.inputs import Inputs
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.cache import cached_rows
from cbmcore.runtime.device import best_device

Architecture = dict[str, Any]
"""The arguments of open_clip's `CLIP` that shape its image tower."""
_NO_TEXT_TOWER = {"context_length": 1, "vocab_size": 1, "width": 1, "heads": 1, "layers": 1}
ROUNDING_MARGIN = 1e-5
"""Well above the error of a cosine that is computed in single precision."""
_FITS: dict[str, Fit] = {"shortest": "crop", "squash": "stretch"}


def read_phrases(path: Path) -> list[str]:
    """Read a file with one phrase a line."""
    return read_lines(path, str)


def similarities(inputs: Inputs, phrases: list[str], clip: str, dtype: torch.dtype = torch.float32) -> Array:
    """Return the cosines [N, phrases]. `clip` is `ARCHITECTURE/WEIGHTS`, or a folder in open_clip's format."""
    if not isinstance(inputs, ImageArray | ImageFiles):
        raise UserError("CLIP needs images, one for each sample, and this data has others. Give model.similarities.")

    @torch.no_grad()
    def chunks() -> Iterator[Array]:
        device = best_device()
        model, preprocess, _ = _load(clip)
        model.to(device, dtype)
        for images in pil_chunks(inputs, "Encoding images with CLIP"):
            pixels = torch.stack([preprocess(image) for image in images]).to(device, dtype)
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                embeddings = model.encode_image(pixels, normalize=True)
            yield embeddings.cpu().numpy()

    images = cached_rows(f"clip/{digest(inputs.fingerprint, _key(clip), dtype)}.npy", len(inputs), chunks)
    return images @ _embedded(phrases, clip, dtype).T


def phrase_labels(inputs: Inputs, phrases: list[str], clip: str) -> Array:
    """Return whether each image is nearer to each phrase than to its negation [N, phrases], alike on all hardware.

    An image with a margin so small that rounding could decide it is encoded again, in double precision.
    """
    both = phrases + [f"not {phrase}" for phrase in phrases]

    def margins(images: Inputs, dtype: torch.dtype) -> Array:
        positive, negative = np.hsplit(similarities(images, both, clip, dtype), 2)
        return positive - negative

    found = margins(inputs, torch.float32)
    labels = found > 0
    doubtful = np.flatnonzero((np.abs(found) < ROUNDING_MARGIN).any(axis=1))
    if len(doubtful):
        labels[doubtful] = margins(inputs.take(doubtful), torch.float64) > 0
    return labels


def _embedded(phrases: list[str], clip: str, dtype: torch.dtype = torch.float32) -> Array:
    """Return the phrases' embeddings [phrases, E], of unit length."""

    @torch.no_grad()
    def chunks() -> Iterator[Array]:
        model, _, tokenize = _load(clip)
        yield model.to(dtype).encode_text(tokenize(phrases), normalize=True).numpy()

    return cached_rows(f"clip/{digest(phrases, _key(clip), dtype)}.npy", len(phrases), chunks)


def _key(clip: str) -> str:
    return file_digest(Path(clip)) if Path(clip).is_dir() else clip


class PhraseScorer(nn.Module):
    """CLIP's image tower with the embeddings of some phrases. It gives an export its cosines, as a backbone would."""

    phrases: Tensor

    def __init__(self, architecture: Architecture, phrases: int) -> None:
        super().__init__()
        self.architecture = architecture
        self.tower = _open_clip().CLIP(**architecture, text_cfg=_NO_TEXT_TOWER).visual
        self.register_buffer("phrases", torch.zeros(phrases, architecture["embed_dim"]))

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (F.normalize(self.tower(images), dim=1) @ self.phrases.T,)


def pretrained_scorer(phrases: list[str], clip: str) -> tuple[PhraseScorer, Preprocessing]:
    """Build the network and the preprocessing that compute `similarities` for a new image."""
    open_clip = _open_clip()
    model = _load(clip)[0]
    config = open_clip.get_model_config(_name_and_weights(clip)[0])
    steps = open_clip.get_model_preprocess_cfg(model)
    if steps["resize_mode"] not in _FITS:
        raise UserError(f"The CLIP model '{clip}' pads its images in a way that an export can't.")
    architecture = {name: config[name] for name in ("embed_dim", "vision_cfg")}
    scorer = PhraseScorer(
        architecture | {"quick_gelu": config.get("quick_gelu") or lacks_quick_gelu(clip)}, len(phrases)
    )
    scorer.tower.load_state_dict(model.visual.state_dict())
    scorer.phrases = torch.tensor(_embedded(phrases, clip))
    height, width = (steps["size"],) * 2 if isinstance(steps["size"], int) else steps["size"]
    look = steps["interpolation"], tuple(steps["mean"]), tuple(steps["std"]), _FITS[steps["resize_mode"]]
    return scorer, Preprocessing((height, width), (height, width), True, *look)


def lacks_quick_gelu(clip: str) -> bool:
    """Whether the name leaves out that its weights were trained with QuickGELU, as `ViT-B-32/openai` does."""
    name, _, weights = clip.partition("/")
    if Path(clip).is_dir() or "quickgelu" in name:
        return False
    return bool(_open_clip().get_pretrained_cfg(name, weights).get("quick_gelu"))


def _open_clip() -> Any:
    try:
        import open_clip
    except ImportError:
        raise UserError("CLIP needs the optional extra. In the project's folder: pip install '.[clip]'") from None
    return open_clip


def _name_and_weights(clip: str) -> tuple[str, str]:
    return (f"local-dir:{clip}", "") if Path(clip).is_dir() else clip.partition("/")[::2]


def _load(clip: str) -> tuple[Any, Any, Any]:
    open_clip = _open_clip()
    name, weights = _name_and_weights(clip)
    try:
        model, preprocess = open_clip.create_model_from_pretrained(
            name, pretrained=weights or None, force_quick_gelu=lacks_quick_gelu(clip)
        )
    except (RuntimeError, OSError, ValueError) as error:
        raise Unavailable(
            f"Could not load the CLIP model '{clip}': {str(error).splitlines()[0][:200]}\n"
            "Name it as ARCHITECTURE/WEIGHTS, such as ViT-B-32-quickgelu/openai, or give a folder in open_clip's "
            "format."
        ) from None
    return model.eval(), preprocess, open_clip.get_tokenizer(name)
