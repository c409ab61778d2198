"""Orders the streams that use a copy which was made on one of them."""

import torch

_KEY = "_memlane_users"


class Users:
    """The streams that use a copy. It is stored on the copy, so that any holder can find it."""

    def __init__(self, copy: torch.Tensor) -> None:
        self._streams: set[torch.cuda.Stream] = set()
        if copy.is_cuda:
            self._made = torch.cuda.current_stream(copy.device).record_event()
            vars(copy)[_KEY] = self

    def add(self, copy: torch.Tensor) -> None:
        stream = torch.cuda.current_stream(copy.device)
        if stream not in self._streams and not torch.cuda.is_current_stream_capturing():
            stream.wait_event(self._made)
            copy.record_stream(stream)
            self._streams.add(stream)

    def follow(self, copy: torch.Tensor) -> None:
        """Makes the current stream wait for every stream that has used the copy."""
        for stream in list(self._streams):
            torch.cuda.current_stream(copy.device).wait_stream(stream)


def join_users(tensor: torch.Tensor) -> None:
    """The current stream is about to use the tensor, which may be such a copy."""
    if (users := getattr(tensor, _KEY, None)) is not None:
        users.add(tensor)
