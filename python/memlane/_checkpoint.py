"""What `Store.open_checkpoint` returns."""

from collections.abc import Mapping
from typing import Any

from ._native import Buffer


class Checkpoint(dict[str, Buffer]):
    """A model's tensors by name, in file order. Tied tensors share one `Buffer`."""

    metadata: dict[str, Any]
    """The files' metadata: strings, numbers, and lists of those."""

    def __init__(
        self, buffers: Mapping[str, Buffer], metadata: dict[str, Any], state_dict_prefix: str = ""
    ) -> None:
        super().__init__(buffers)
        self.metadata = metadata
        self._prefix = state_dict_prefix

    def state_dict(self) -> "Checkpoint":
        """Returns the model's tensors, under the names that the model uses.

        This is the whole checkpoint, unless a PyTorch file nests the model under a key such as
        `state_dict`.
        """
        inside = (name for name in self if name.startswith(self._prefix))
        return Checkpoint({it.removeprefix(self._prefix): self[it] for it in inside}, self.metadata)
