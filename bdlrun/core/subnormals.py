"""Reading numbers under 1e-38 as 0.

A long MAP fit drives the weights of unused units there, and a CPU computes with them many times
more slowly. The switch belongs to each thread.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def are_flushed() -> bool:
    return sys.float_info.min / 2 == 0


@contextmanager
def flushed(wanted: bool) -> Iterator[None]:
    before = are_flushed()
    torch.set_flush_denormal(wanted)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)
