"""Keeping what a frozen body computes for each row: in memory, or else on disk."""

import shutil
import tempfile
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from bdlrun.core import streams
from bdlrun.core.network.streamed_inputs import Inputs, StreamedInputs
from bdlrun.core.streams import FileReader, Stream

CACHING = "Caching the frozen layers"
# Where the rows themselves are in memory, their features may take this much of it.
_MOST_BYTES_BESIDE_ROWS = 2_000_000_000


def cached_features(
    inputs: np.ndarray | Stream, body: Callable[[np.ndarray], Tensor], one: Tensor, at_once: int
) -> Inputs | None:
    """`one` is a row's features. None if there is no room for all."""
    rows, needed = Stream.of(inputs), len(inputs) * one.nbytes
    limit = streams.MOST_HELD_BYTES if inputs is rows else _MOST_BYTES_BESIDE_ROWS
    if needed > max(limit, shutil.disk_usage(tempfile.gettempdir()).free // 2):
        return None
    size = min(at_once, streams.ROWS_IN_A_READ) if inputs is rows else at_once
    count = -(-len(rows) // size)
    blocks = map(
        body, tqdm(rows.batches(size), "frozen layers", count, False, disable=None, delay=2)
    )
    if needed > limit:
        stored = Stream(FileReader(each.cpu().numpy() for each in blocks), np.arange(len(rows)))
        return StreamedInputs(
            stored, lambda some: torch.from_numpy(some).to(one.device), one.device
        )
    features = one.new_empty(len(rows), *one.shape)
    for index, block in enumerate(blocks):
        features[index * size :][: len(block)] = block
    return features
