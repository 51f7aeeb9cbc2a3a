"""Passing a pile through the model in the background, so that the page opens at once."""

import threading

import numpy as np

from cbmcore.config.errors import UserError, some
from cbmcore.exporting.inference import Encoded, confidences
from cbmcore.exporting.predictor import Predictor
from sweeps.engine.display import say
from sweeps.serve.pile import Pile

_BATCH = {"images": 8, "text": 16, "features": 512, "several": 4}


class Scorer:
    """Knows how sure the model is of each sample that it has reached so far. The first batch is scored at once."""

    def __init__(self, model: Predictor, pile: Pile) -> None:
        self.unreadable: dict[str, str] = {}
        """By key, why a sample is left out."""
        self._model = model
        self._pile = pile
        self._keys = np.array(pile.keys, object)
        self._positions = {key: position for position, key in enumerate(pile.keys)}
        self._confidence = np.full(len(pile.keys), np.inf)
        self.encoded: dict[str, Encoded] = {}
        self.model_lock = threading.Lock()
        """Held by whoever runs the model's encoder."""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._score_the_rest, daemon=True)

        # In a random order, so that a pile that is sorted by class doesn't start with one class.
        shuffled = np.random.default_rng(0).permutation(self._keys).tolist()
        size = _BATCH[model.reads]
        self._batches = (shuffled[start : start + size] for start in range(0, len(shuffled), size))
        for batch in self._batches:
            self._score(batch)
            if self.encoded:
                return
        raise UserError(f"No sample can be read: {some([*pile.notes, *self.unreadable.values()], 3)}")

    def least_sure_first(self) -> list[str]:
        """Return all keys. Those that aren't scored yet come last."""
        return self._keys[self._confidence.argsort(kind="stable")].tolist()

    def encode_now(self, key: str) -> Encoded | None:
        """Score a sample ahead of its turn. Return None if it can't be read."""
        self._score([key])
        return self.encoded.get(key)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _score_the_rest(self) -> None:
        for batch in self._batches:
            if self._stopping.wait(0.002):  # The pause lets a waiting request take the model.
                return
            self._score(batch)
        if self.unreadable:
            reasons = some(self.unreadable.values(), 3)
            say(f"Note: {len(self.unreadable):,} sample(s) can't be read, and are left out: {reasons}")

    def _score(self, keys: list[str]) -> None:
        with self.model_lock:
            samples = {}
            prepared = []
            for key in keys:
                try:
                    prepared.append(self._model.prepare(self._pile.sample(key)))
                    samples[key] = self._pile.sample(key)
                except UserError as error:
                    self.unreadable[key] = f"{self._pile.name(key)}: {error}"
            if not samples:
                return
            encoded = self._model.encode_prepared(prepared, list(samples.values()))
        self.encoded.update(zip(samples, encoded, strict=True))
        self._confidence[[self._positions[key] for key in samples]] = confidences(self._model.deployed, encoded)
