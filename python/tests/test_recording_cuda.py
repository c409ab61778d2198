"""A store's uploads in a graph that PyTorch captures, in its default global mode."""

import contextlib
import time

import pytest
import torch

import memlane
from memlane._native import Recording

MIB = 1 << 20
RING = 2 * MIB


def weights(seed, count=3 * MIB // 2 + 7):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)).bfloat16()


def noise(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (MIB + 3,), dtype=torch.uint8, generator=generator)


def handle():
    return torch.cuda.current_stream().cuda_stream


def eventually(what, happened):
    deadline = time.monotonic() + 30
    while not happened():
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.001)


class Pass:
    """A graph that loads buffers into one slot in turn, and leaves a copy of each."""

    def __init__(self, store):
        self.store, self.graph, self.outputs = store, torch.cuda.CUDAGraph(), []

    @contextlib.contextmanager
    def capturing(self):
        with torch.cuda.graph(self.graph):
            self.recording = Recording(self.store, handle(), RING)
            self.slot = torch.zeros(4 * MIB, dtype=torch.uint8, device="cuda")
            try:
                yield self
            finally:
                self.recording.finish()
                self.recording.finish()

    def load(self, buffer):
        self.recording.load(buffer, self.slot.data_ptr(), handle())
        self.outputs.append(self.slot[: buffer.nbytes].clone())

    def replay(self):
        for output in self.outputs:
            output.zero_()
        self.recording.before_replay(handle())
        self.graph.replay()
        self.recording.after_replay(handle())

    def assert_holds(self, tensors):
        torch.cuda.synchronize()
        for index, (output, tensor) in enumerate(zip(self.outputs, tensors, strict=True)):
            assert torch.equal(output.cpu(), tensor.view(torch.uint8)), f"output {index} differs"


def loading(store, buffers):
    with Pass(store).capturing() as captured:
        for buffer in buffers:
            captured.load(buffer)
    return captured


def test_buffers_come_to_the_host_during_the_capture_and_every_replay_gives_them(gpu, tmp_path):
    store = memlane.Store(gpu, device_budget=8 * MIB, host_budget=32 * MIB, spill_dir=tmp_path)
    tensors = [weights(1), noise(2), weights(3), weights(4), weights(5, 100)]
    buffers = [store.put(tensor.to(gpu)) for tensor in tensors]
    buffers[2].move_to("file")
    captured = loading(store, [*buffers, buffers[0]])
    for _ in range(2):
        before = store.stats()
        captured.replay()
        captured.assert_holds([*tensors, tensors[0]])
        after, route = store.stats(), ("host", "device")
        plain = after.moved[route] - before.moved[route]
        assert plain == sum(buffer.nbytes for buffer in [*buffers, buffers[0]])
        assert after.moved_stored[route] - before.moved_stored[route] < 0.9 * plain
        others = [store.put(weights(seed).to(gpu)) for seed in range(12)]
        del others
    del buffers, store, captured.store
    captured.replay()
    captured.assert_holds([*tensors, tensors[0]])


def test_two_graphs_share_a_ring_on_two_streams_and_give_it_back(gpu):
    store = memlane.Store(gpu, device_budget=RING, host_budget=32 * MIB, lease_timeout=0.2)
    tensors = [weights(1), weights(2)]
    buffers = [store.put(tensor) for tensor in tensors]
    passes = [loading(store, [buffer] * 3) for buffer in buffers]
    assert store.stats().used["device"] == RING
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for index in [0, 1] * 10:
        with torch.cuda.stream(streams[index]):
            passes[index].replay()
    for captured, tensor in zip(passes, tensors, strict=True):
        captured.assert_holds([tensor] * 3)
    with pytest.raises(memlane.DeadlineError, match="still leased"):
        buffers[0].discard()
    del passes, captured
    eventually("the ring goes back", lambda: store.stats().used["device"] == 0)
    buffers[0].discard()


def test_a_forked_stream_loads_while_a_recording_and_a_lease_are_dropped(gpu):
    store = memlane.Store(gpu, device_budget=8 * MIB, host_budget=32 * MIB)
    tensor, fork = weights(1), torch.cuda.Stream()
    buffer = store.put(tensor)
    earlier = loading(store, [store.put(weights(2))])
    earlier.replay()
    leased = torch.from_dlpack(store.put(noise(3)).read())
    with Pass(store).capturing() as captured:
        del earlier.recording, leased
        fork.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(fork):
            captured.load(buffer)
        torch.cuda.current_stream().wait_stream(fork)
    captured.replay()
    captured.assert_holds([tensor])


def test_a_host_that_is_too_small_raises_and_so_does_each_replay(gpu, tmp_path):
    store = memlane.Store(gpu, device_budget=8 * MIB, host_budget=2 * MIB, spill_dir=tmp_path)
    buffers = [store.put(noise(seed).to(gpu)) for seed in range(2)]
    for buffer in buffers:
        buffer.move_to("file")
    with Pass(store).capturing() as captured:
        captured.load(buffers[0])
        with pytest.raises(memlane.NoRoomError, match="host_budget"):
            captured.load(buffers[1])
    with pytest.raises(memlane.NoRoomError, match="host_budget"):
        captured.replay()
    buffers[0].discard()


def test_a_stream_that_is_not_capturing_is_refused(gpu):
    with pytest.raises(memlane.InvalidError, match="isn't capturing"):
        Recording(memlane.Store(gpu), handle(), RING)


def test_the_cpu_has_no_recordings():
    with pytest.raises(memlane.InvalidError, match="no streams"):
        Recording(memlane.Store("cpu"), 0, RING)
