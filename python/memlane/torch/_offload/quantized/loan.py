"""Lends a quantized module ordinary tensors for one call, and stores what it writes to them."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..calling import is_wrapper
from ..reading import copied, leased
from ..source import Source, View
from ..weight import Weight
from ..writing import keep, source_for
from .classes import attributes_of, bare, like
from .state import Walk


class Loan:
    """The tensors that are lent for one call.

    An untrusted module may write without PyTorch noticing. It is lent copies, which are compared
    with the originals afterwards.
    """

    def __init__(
        self, module: torch.nn.Module, stand_ins: list[Weight], *, is_trusted: bool, may_lease: bool
    ) -> None:
        self._module, self._stand_ins = module, stand_ins
        self._is_trusted, self._may_lease = is_trusted, may_lease
        self._elements: dict[Source, torch.Tensor] = {}
        self._before: dict[Source, torch.Tensor] = {}
        self._by_address: dict[int, Source] = {}
        self._by_path: dict[str, Source] = {}
        self._lent: dict[int, tuple[torch.Tensor, int, Weight]] = {}
        """Each lent tensor, its version when it was lent, and the stand-in that it replaces."""

    def begin(self) -> None:
        sources = dict.fromkeys(it._memlane_source for it in self._stand_ins)
        # Inference tensors can't be parameters, and have no version counter to show writes.
        with torch.inference_mode(False), torch.no_grad():
            found = leased(sources) if self._may_lease else {it: copied(it) for it in sources}
            if not self._is_trusted:
                self._before, found = found, {source: it.clone() for source, it in found.items()}
            self._elements = found
            self._by_address = {_address_of(it): source for source, it in found.items()}
            Walk(self._lend).through(self._module)

    def _lend(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        if not isinstance(tensor, Weight):
            return tensor
        source = self._by_path[path] = tensor._memlane_source
        lent = like(tensor, tensor._memlane_view.within(self._elements[source]))
        self._lent[id(lent)] = lent, lent._version, tensor
        return lent

    @property
    def sources(self) -> list[Source]:
        return list(self._elements)

    def lent_for(self, tensor: torch.Tensor) -> torch.Tensor:
        return next((lent for lent, _, it in self._lent.values() if it is tensor), tensor)

    def cut_off(self, result: Any) -> Any:
        """Returns `result` with no reference to the leases, through its memory or its graph."""

        def let_go(output: torch.Tensor) -> torch.Tensor:
            if self._source_under(output) is not None:
                output = output.clone()
            return output if output.grad_fn is None else output.detach().requires_grad_()

        if isinstance(result, torch.Tensor):
            return let_go(result)
        return tree_map_only(torch.Tensor, let_go, result)

    def end(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            try:
                replaced = self._take_back()
                written = {it: self._elements[it].clone() for it in self._written()}
            finally:
                # End the leases first, to make room. Autocast's cache of casts would keep them.
                for table in (self._elements, self._before, self._lent):
                    table.clear()
                if torch._C._is_any_autocast_enabled():
                    torch.clear_autocast_cache()
            for source, elements in written.items():
                keep(source, elements)
            if replaced:
                self._offload_again(replaced)

    def _written(self) -> set[Source]:
        with torch._C.DisableTorchFunctionSubclass():
            lent = self._lent.values()
            found = {it._memlane_source for tensor, old, it in lent if tensor._version != old}
        return found | {
            source
            for source, before in self._before.items()
            if not torch.equal(before.view(torch.uint8), self._elements[source].view(torch.uint8))
        }

    def _take_back(self) -> dict[str, int]:
        """Puts the stand-ins back, and returns the path and address of each replaced tensor."""
        replaced = {}

        def change(tensor: torch.Tensor, path: str) -> torch.Tensor:
            if (source := self._source_under(tensor)) is None:
                if path in self._by_path and not is_wrapper(tensor):
                    replaced[path] = _address_of(tensor)
                return tensor
            view, known = View.of(tensor), self._lent.get(id(tensor))
            if known is None or not _is_same(known[2], source, view):
                return like(tensor, Weight(source, view, False))
            stand_in = known[2]
            for name in attributes_of(stand_in):
                del vars(stand_in)[name]
            vars(stand_in).update(attributes_of(tensor))
            return stand_in

        Walk(change).through(self._module)
        return replaced

    def _offload_again(self, replaced: dict[str, int]) -> None:
        """Offloads the tensors that the module put in place of lent ones, as in a repacking."""
        olds = {address: self._by_path[path] for path, address in replaced.items()}
        news: dict[int, Source] = {}

        def change(tensor: torch.Tensor, _: str) -> torch.Tensor:
            old = None if is_wrapper(tensor) else olds.get(address := _address_of(tensor))
            if old is None or tensor.device != old.lender.device:
                return tensor
            if address not in news:
                count = tensor.untyped_storage().nbytes() // tensor.itemsize
                news[address] = source_for(bare(tensor).detach().as_strided((count,), (1,), 0), old)
            return like(tensor, Weight(news[address], View.of(tensor), False))

        Walk(change).through(self._module)

    def _source_under(self, tensor: torch.Tensor) -> Source | None:
        with torch._C.DisableTorchFunctionSubclass():
            if tensor.layout != torch.strided or is_wrapper(tensor):
                return None
            return self._by_address.get(_address_of(tensor))


def _address_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_same(stand_in: Weight, source: Source, view: View) -> bool:
    old = stand_in._memlane_view
    return (
        stand_in._memlane_source is source
        and (old.dtype, old.offset) == (view.dtype, view.offset)
        and (tuple(old.shape), tuple(old.strides)) == (tuple(view.shape), tuple(view.strides))
    )
