"""Image-phrase similarities from a CLIP model, through open_clip. Computed once and cached."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from cbmcore.base.arrays import Array
from cbmcore.base.cache import cached_rows, digest, file_digest
from cbmcore.base.device import best_device
from cbmcore.base.errors import UserError
from cbmcore.data.files import read_lines
from cbmcore.data.images import pil_chunks
from cbmcore.data.inputs import Inputs, Texts, Vectors


def read_phrases(path: Path) -> list[str]:
    """One phrase a line."""
    return read_lines(path, str)


def similarities(inputs: Inputs, phrases: list[str], clip: str) -> Array:
    """[N, phrases] cosines. `clip` is `ARCHITECTURE/WEIGHTS`, or a folder in open_clip's format."""
    if isinstance(inputs, Vectors | Texts):
        raise UserError("CLIP needs images, and this dataset has feature columns. Give model.similarities.")

    @torch.no_grad()
    def chunks() -> Iterator[Array]:
        model, preprocess, tokenize = _load(clip)
        device = best_device()
        model.to(device).eval()
        texts = model.encode_text(tokenize(phrases).to(device), normalize=True)
        for images in pil_chunks(inputs, "Comparing images with phrases"):
            pixels = torch.stack([preprocess(image) for image in images]).to(device)
            yield (model.encode_image(pixels, normalize=True) @ texts.T).float().cpu().numpy()

    weights = file_digest(Path(clip)) if Path(clip).is_dir() else clip
    weights += " with its own activation" if lacks_quick_gelu(clip) else ""
    return cached_rows(f"clip/{digest(inputs.fingerprint, phrases, weights)}.npy", len(inputs), chunks)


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


def _load(clip: str) -> tuple[Any, Any, Any]:
    open_clip = _open_clip()
    name, _, weights = (f"local-dir:{clip}", "", "") if Path(clip).is_dir() else clip.partition("/")
    try:
        model, preprocess = open_clip.create_model_from_pretrained(
            name, pretrained=weights or None, force_quick_gelu=lacks_quick_gelu(clip)
        )
    except (RuntimeError, OSError, ValueError) as error:
        raise UserError(
            f"Could not load the CLIP model '{clip}': {str(error).splitlines()[0][:200]}\n"
            "Name it as ARCHITECTURE/WEIGHTS, such as ViT-B-32-quickgelu/openai, or give a folder in open_clip's "
            "format."
        ) from None
    return model, preprocess, open_clip.get_tokenizer(name)
