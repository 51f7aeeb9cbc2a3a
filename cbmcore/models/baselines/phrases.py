"""What the two CLIP models share: their concepts are phrases, scored by image-phrase cosines."""

from pathlib import Path

import numpy as np
from torch import Tensor, nn

from cbmcore.config.errors import UserError
from cbmcore.data.clip import read_phrases, similarities
from cbmcore.data.dataset import Dataset
from cbmcore.models.layers.heads import attribute
from cbmcore.models.protocol import ConceptModel, Correction, ModelConfig
from cbmcore.runtime.arrays import Array


class PhrasesConfig(ModelConfig):
    """The keys of a model whose concepts are phrases that CLIP scores."""

    file_fields = ("order", "phrases", "clip", "similarities")

    phrases: str = ""
    """A file with one concept phrase a line."""
    clip: str = "ViT-B-16-quickgelu/openai"
    """The CLIP model: open_clip's `ARCHITECTURE/WEIGHTS`, or a folder."""
    similarities: str = ""
    """In the place of CLIP: a `.npy` file of cosines [samples, phrases], with the rows of `load_dataset`."""

    def side_names(self) -> tuple[str, ...]:
        return tuple(read_phrases(Path(self.phrases))) if self.phrases else ()

    def side_inputs(self, dataset: Dataset) -> Array:
        if not self.similarities:
            if not self.phrases:
                raise UserError(f"{self.name} needs --set model.phrases=FILE or --set model.similarities=FILE.npy.")
            return similarities(dataset.inputs, read_phrases(Path(self.phrases)), self.clip)
        try:
            given = np.load(self.similarities, allow_pickle=False).astype(np.float32)
        except (OSError, ValueError, EOFError, AttributeError) as error:
            raise UserError(f"model.similarities={self.similarities} is not a readable .npy file: {error}") from None
        if given.ndim != 2 or len(given) != len(dataset) or not (np.abs(given) <= 1.001).all():
            raise UserError(
                f"model.similarities must hold cosines in {len(dataset):,} rows, one a sample. "
                f"It has the shape {given.shape} and values up to {np.abs(given).max():.3g}."
            )
        names = self.side_names()
        if names and len(names) != given.shape[1]:
            raise UserError(f"model.phrases has {len(names)} phrases, and model.similarities {given.shape[1]} columns.")
        return given


class PhraseModel(ConceptModel):
    """A model whose state is a score for each phrase, which a linear head reads.

    In its export the phrases are its concepts, each a continuous one.
    """

    needs_frozen_backbone = True
    no_concepts = "its concepts are CLIP phrases, which have no ground truth"
    head: nn.Linear

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self.head(state)

    def contributions(self, state: Tensor, correction: Correction, level: int) -> Tensor:
        return attribute(self.head, state)
