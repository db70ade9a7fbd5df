"""What the tests run in the process where Triton is interpreted."""

import inspect
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import interpreter_builder

from bdlrun.backends.kernels.gpu import forward as triton_forward
from bdlrun.backends.kernels.gpu import sweep as triton_sweep
from bdlrun.methods import Gibbs
from bdlrun.methods.mcmc.gibbs import choice, sampler, triton_engine
from tests.gpu.sweeps import Case, mlp_of
from tests.problems import all_draws


@triton.jit
def _count_to(limit):
    for step in range(tl.load(limit)):
        tl.store(limit, step)


def can_loop():
    """Triton 3.6 cannot, with NumPy 2.4."""
    try:
        _count_to[(1,)](torch.tensor([2]))
    except InterpreterError:
        return False
    return True


class MemoryWatch:
    """Finds the faults that the interpreter, with its one thread, would run through unharmed.

    Any two accesses may come from different threads of a program. So between two barriers, an
    address that is written must not be touched again, nor have been touched before.
    """

    def __init__(self, ignored_barriers):
        self.faults = set()
        self._ignored = ignored_barriers
        self._read, self._written, self._ever_written = set(), set(), set()
        self._owners = {}

    def launch(self, tables, chains):
        def span(tensor):
            return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes

        self._spans = np.array([span(tensor) for tensor in (*tables, *chains)], np.uint64)
        scratch = chains.pre, chains.node, chains.log_probs
        self._scratch = [range(*span(tensor)) for tensor in scratch]

    def access(self, pointers, mask, is_write):
        addresses = np.unique(pointers.data[mask.data != 0])
        inside = (addresses[:, None] >= self._spans[:, 0]) & (
            addresses[:, None] < self._spans[:, 1]
        )
        if not inside.any(1).all():
            raise IndexError("out of bounds")
        touched, program = set(addresses.tolist()), interpreter_builder.grid_idx
        if touched & self._written or (is_write and touched & self._read):
            self.faults.add("race")
        (self._written if is_write else self._read).update(touched)
        if is_write:
            self._ever_written |= touched
        if touched and any(int(addresses[0]) in scratch for scratch in self._scratch):
            if not touched <= self._ever_written:
                self.faults.add("read before written")
            if any(self._owners.setdefault(address, program) != program for address in touched):
                self.faults.add("shared between chains")

    def barrier(self):
        if _calling_function() not in self._ignored:
            self._read, self._written = set(), set()

    @contextmanager
    def watching(self):
        builder, engine = interpreter_builder, triton_engine.TritonEngine
        load, store = builder.create_masked_load, builder.create_masked_store
        make_arrays = engine.chain_arrays

        def watched_arrays(owner, *arguments):
            chains = make_arrays(owner, *arguments)
            self.launch(owner.tables, chains)
            return chains

        def watched_load(pointers, mask, *rest):
            self.access(pointers, mask, is_write=False)
            return load(pointers, mask, *rest)

        def watched_store(pointers, value, mask, *rest):
            self.access(pointers, mask, is_write=True)
            return store(pointers, value, mask, *rest)

        with (
            mock.patch.object(engine, "chain_arrays", watched_arrays),
            mock.patch.multiple(
                builder,
                create_masked_load=watched_load,
                create_masked_store=watched_store,
                create_barrier=self.barrier,
            ),
        ):
            yield


def _calling_function():
    frame = inspect.currentframe()
    while not frame.f_globals.get("__name__", "").startswith("bdlrun.backends.kernels.gpu"):
        frame = frame.f_back
    return frame.f_code.co_name


@np.errstate(all="ignore")
def compare(case, ignored_barriers=()):
    """How the kernel differs from the torch engine, and its faults in the use of memory."""
    watch = MemoryWatch(ignored_barriers)
    with watch.watching():
        return case.disagreement(), watch.faults


@triton.jit
def _slightly_wrong_activation(z, activation: tl.constexpr):
    return 2 * tl.sigmoid(2.02 * z) - 1


@triton.jit
def _forgetful_close(tables, chain, layer, unit, side, shape: tl.constexpr):
    tl.debug_barrier()


@triton.jit
def _no_prior(tables, chain, block, shape: tl.constexpr):
    return 0.0


@triton.jit
def _uncompilable(tables, chain, block, shape: tl.constexpr):
    return tl.arange(0, 3)


DEFECTS = {
    "activation": (triton_forward, "activate", _slightly_wrong_activation),
    "stale_cache": (triton_sweep, "close_node", _forgetful_close),
    "no_prior": (triton_sweep, "_prior_gain", _no_prior),
    "uncompilable": (triton_sweep, "_prior_gain", _uncompilable),
}


@np.errstate(all="ignore")
def run_gibbs(engine, defect=None):
    """The plan and draws of a short run that chooses its engine as it would on a GPU."""
    choose_engine = choice.choose_engine

    def choose(rule, name, chains):
        if name == "torch":
            return choose_engine(rule, name, chains)
        return choice.choose_on_cuda(rule, mlp_of(rule), name, chains)

    settings = Gibbs(
        sweeps=3, burn_in=1, batch_size=13, blocking="nodes", proposal_variance=0.1, engine=engine
    )
    with (
        mock.patch.object(sampler, "choose_engine", choose),
        mock.patch.object(*DEFECTS[defect]) if defect else nullcontext(),
    ):
        method = settings.bind(Case().rule().problem, seed=0)
        return method.plan, all_draws(method)[0]
