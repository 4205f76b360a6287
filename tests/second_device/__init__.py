"""A pretend GPU: its tensors hold CPU data, and follow CUDA's rules on mixing devices.

Importing it takes torch's one slot for a custom device for good, so it gets a process of its own.
"""

from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

backend_registration._setup_privateuseone_for_python_backend("elsewhere")
torch.elsewhere.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE, aten = torch.device("elsewhere:0"), torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_DEPEND_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
waits = []
"""The operations at which a host would have waited for the device."""


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **kwargs or {})

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "data":
            self.held = value.held

    def tolist(self):
        return self.cpu().tolist()


def _run(op, *args, **kwargs):
    _check(op.overloadpacket, args, kwargs)
    goes_to_cpu = (kwargs.get("device") or DEVICE).type == "cpu"
    given = {id(_unwrap(each)): each for each in _list_tensors(args, kwargs)}
    result = op(*tree_map(_unwrap, args), **tree_map(_unwrap, kwargs))
    is_from_device = any(not each.is_cpu for each in given.values())
    has_mask = op.overloadpacket in _INDEXING and any(t.dtype == torch.bool for t in given.values())
    depends_on_data = op.overloadpacket not in _INDEXING and _DEPEND_ON_DATA.intersection(op.tags)
    is_copied_back = goes_to_cpu or (op.overloadpacket is aten.copy_ and args[0].is_cpu)
    if is_from_device and (is_copied_back or has_mask or depends_on_data):
        waits.append(op)
    if torch.Tag.inplace_view in op.tags:
        args[0].data = Elsewhere(result)

    def wrap(each):
        if goes_to_cpu or not isinstance(each, torch.Tensor):
            return each
        return given[id(each)] if id(each) in given else Elsewhere(each)

    return tree_map(wrap, result)


def _check(op, args, kwargs):
    """From the CPU, CUDA takes only copies, indices and single numbers."""
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op}: a CPU generator for a tensor on the device")
    if op in (aten.copy_, aten._to_copy):
        return
    written = args[0] if op.__name__.endswith("_") or op in _INDEXING else None
    operands = _list_tensors((args[0], args[2:]) if op in _INDEXING else args, kwargs)
    if any(each.is_cpu and (each.ndim or each is written) for each in operands):
        raise RuntimeError(f"{op}: expected all tensors to be on the same device")


def _list_tensors(*trees):
    return [each for each in tree_leaves(trees) if isinstance(each, torch.Tensor)]


def _unwrap(each):
    if isinstance(each, torch.device):
        return torch.device("cpu")
    return each.held if isinstance(each, Elsewhere) else each


# Factories, and calls such as torch.tensor, never reach __torch_dispatch__.
_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_RANGES = aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default
for _op in (aten.copy_.default, aten.eye.default, *_RANGES):
    _kernels.impl(_op, partial(_run, _op), "PrivateUse1")
