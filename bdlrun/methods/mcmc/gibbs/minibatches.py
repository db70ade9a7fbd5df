"""The rows that each sweep is scored on."""

import numpy as np

from bdlrun.core.randomness import derive


class SweepBatches:
    """Batches of exactly `size` rows, without replacement within an epoch.

    Rows left over at the end of an epoch wait for a later one. Given `classes`, every batch
    holds each class in its share of the data, to within two rows.
    """

    def __init__(self, rows: int, size: int, classes: np.ndarray | None, seed: int) -> None:
        self.size, self._rows, self._seed = size, rows, seed
        labels = np.zeros(rows) if classes is None else classes
        self._strata = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        self._epochs: dict[int, tuple[int, np.ndarray]] = {}

    def rows(self, chain: int, sweep: int) -> np.ndarray:
        epoch, batch = divmod(sweep, self._rows // self.size)
        if self._epochs.get(chain, (None,))[0] != epoch:
            self._epochs[chain] = epoch, self._shuffle(derive(self._seed, "batches", chain, epoch))
        return self._epochs[chain][1][batch * self.size : (batch + 1) * self.size]

    def _shuffle(self, rng: np.random.Generator) -> np.ndarray:
        """Shuffle each class, and space its rows evenly along the epoch."""
        shuffled = np.concatenate([rng.permutation(stratum) for stratum in self._strata])
        places = [(np.arange(len(s)) + rng.random()) / len(s) for s in self._strata]
        order = shuffled[np.argsort(np.concatenate(places), kind="stable")]
        # Turned at random, or rare classes would never be among the rows left over.
        return np.roll(order, rng.integers(self._rows))
