import numpy as np
import torch

from cbmcore.data import clip
from cbmcore.data.images.inputs import ImageArray


def test_labels_do_not_depend_on_the_hardwares_rounding(generated, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
    images = ImageArray("noise", 32, np.arange(40), lambda rows: [pixels[rows]])
    phrases = [f"a thing {j}" for j in range(30)]
    model = str(generated("clip"))
    both = phrases + [f"not {phrase}" for phrase in phrases]
    exact = clip.similarities(images, both, model, torch.float64)
    assert np.abs(clip.similarities(images, both, model) - exact).max() < clip.ROUNDING_MARGIN / 4

    # Another processor, whose errors are as large as the margin allows. Both are magnified so that some labels flip.
    margin = np.quantile(np.abs(exact[:, :30] - exact[:, 30:]), 0.02)
    error = np.random.default_rng(1).choice([-0.45, 0.45], exact.shape) * margin
    similarities = clip.similarities

    def elsewhere(inputs, phrases, name, dtype):
        return exact + error if dtype == torch.float32 else similarities(inputs, phrases, name, dtype)

    monkeypatch.setattr(clip, "ROUNDING_MARGIN", margin)
    monkeypatch.setattr(clip, "similarities", elsewhere)
    expected = exact[:, :30] > exact[:, 30:]
    assert not np.array_equal((exact + error)[:, :30] > (exact + error)[:, 30:], expected)
    assert np.array_equal(clip.phrase_labels(images, phrases, model), expected)
