"""A second device for machines without one. Its tensors keep their real values on the CPU.

As on a GPU, they cannot meet a tensor of the host, nor become an array. Installing it changes
torch for good, so it takes a process of its own.
"""

import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "standin"
_aten = torch.ops.aten
_MOVES = (_aten.copy_.default, _aten._to_copy.default)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        own = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=torch.device(NAME, 0), **layout
        )
        own.held = held
        return own

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), named=None):
        return _run(operation, arguments, dict(named or {}))

    def __repr__(self):
        return f"Remote({self.held})"

    def __format__(self, spec):
        return format(self.held, spec)

    def tolist(self):
        return self.held.tolist()


class _Factories(TorchDispatchMode):
    """An operation that makes a tensor has no argument to announce the device."""

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        return _run(operation, arguments, dict(named or {}))


def _run(operation, arguments, named):
    tensors = [each for each in tree_leaves((arguments, named)) if torch.is_tensor(each)]
    is_here = any(isinstance(each, Remote) for each in tensors)
    goes_here = named["device"].type == NAME if named.get("device") else is_here
    if not (is_here or goes_here):
        return operation(*arguments, **named)
    # A GPU takes single numbers from the host, and positions for an index in brackets.
    is_index = operation.overloadpacket in (_aten.index, _aten.index_put, _aten.index_put_)
    checked = [arguments[0], *arguments[2:3]] if is_index else tensors
    from_the_host = [each for each in checked if not isinstance(each, Remote) and each.ndim]
    if is_here and from_the_host and operation not in _MOVES:
        raise RuntimeError(f"{operation} got tensors on two devices")
    inner, options = tree_map_only(Remote, lambda each: each.held, (arguments, named))
    result = operation(*inner, **options | ({"device": "cpu"} if "device" in options else {}))
    if operation is _aten.copy_.default:
        return arguments[0]
    if not goes_here:
        return result
    result = tree_map_only(torch.Tensor, Remote, result)
    return return_and_correct_aliasing(operation, arguments, named, result)


def install():
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    import bdlrun.experiment  # noqa: F401
    from bdlrun.core import devices, randomness

    _setup_privateuseone_for_python_backend(NAME)
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    resolve, derive_on = devices.resolve_device, randomness.derive_on
    own = {
        resolve: lambda name: torch.device("cpu" if str(name) == "cpu" else f"{NAME}:0"),
        derive_on: lambda device, *key: derive_on(torch.device("cpu"), *key),
    }
    for module in [each for name, each in sys.modules.items() if name.startswith("bdlrun.")]:
        for plain, replacement in own.items():
            if hasattr(module, plain.__name__):
                setattr(module, plain.__name__, replacement)
    _Factories().__enter__()
