"""Tracks the parameters that a discard zeroed, and that haven't been reloaded since."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module

from .contents import Contents


class Reload:
    """The parameters that must be reloaded, which are called *owed*.

    A write through `.data` or by a kernel doesn't change a tensor's version, so values are checked
    too.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._versions: dict[int, int | None] = {}
        """The version of each owed parameter, by the parameter's id."""
        self._may_be_zero: set[int] = set()
        """The owed parameters whose old values weren't inspected, and so may rightly be zero."""

    def after_discard(self, *, is_awake: bool) -> "Reload":
        """What is owed if the region is discarded now."""
        after = Reload(self._contents)
        for module in self._contents.modules():
            for parameter in module._parameters.values():
                if parameter is None or not self._contents.holds(parameter):
                    continue
                key = id(parameter)
                was_owed = self._is_unwritten(parameter)
                if not parameter.numel() or (is_awake and not was_owed and _is_zero(parameter)):
                    continue
                may_be_zero = key in self._may_be_zero if was_owed else not is_awake
                if may_be_zero:
                    after._may_be_zero.add(key)
                after._versions[key] = _version(parameter)
        return after

    def missing(self, module: Module) -> list[str]:
        """The names of the module's parameters that are still owed."""
        owed = dict(self._owed(module))
        if any(it.is_cuda for it in owed.values()) and torch.cuda.is_current_stream_capturing():
            return []  # Values can't be read now.
        zeros = [name for name, it in owed.items() if self._is_unwritten(it) and _is_zero(it)]
        # Zeros that may be right still count if the loader changes versions, or loaded no matrix.
        matrices = {name for name, it in owed.items() if it.dim() > 1}
        changes_versions = not all(map(self._is_unwritten, owed.values()))
        if changes_versions or (matrices and matrices <= set(zeros)):
            return zeros
        return [name for name in zeros if id(owed[name]) not in self._may_be_zero]

    def is_owed_by(self, module: Module) -> bool:
        return bool(self._versions) and any(True for _ in self._owed(module))

    def settle(self, module: Module) -> None:
        for _, parameter in list(self._owed(module)):
            del self._versions[id(parameter)]

    def _owed(self, module: Module) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in module.named_parameters():
            if id(parameter) in self._versions and self._contents.holds(parameter):
                yield name, parameter

    def _is_unwritten(self, parameter: Tensor) -> bool:
        return self._versions.get(id(parameter), -1) == _version(parameter)


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _is_zero(tensor: Tensor) -> bool:
    """Whether all its bytes are zero. Bytes are compared, since not every type has arithmetic."""
    data = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    size = tensor.element_size()
    shape, strides = (*tensor.shape, size), (*(it * size for it in tensor.stride()), 1)
    data.set_(tensor.untyped_storage(), tensor.storage_offset() * size, shape, strides)
    # Most weights show a value at once, and needn't be read whole.
    first = data[(0,) * max(0, tensor.dim() - 1)]
    return not (first.any() or data.any())
