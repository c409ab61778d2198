"""`memlane.Cache`, from Python."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import memlane


def opened(folder, device="cpu", **options):
    options = {"disk_budget": "64MiB", "host_budget": "16MiB"} | options
    return memlane.Cache(folder, device=device, **options)


def random_bytes(*shape, device="cpu"):
    return torch.randint(256, shape, dtype=torch.uint8).to(device)


def spans_of(pages):
    return [[(it.data_ptr(), it.nbytes) for it in page] for page in pages]


def test_a_tensor_comes_back_with_its_type_and_shape_after_a_restart(tmp_path, device):
    tensors = {
        b"\xff\0": torch.randn(3, 5, 7).bfloat16(),
        "turned": torch.arange(12).view(3, 4).T,
        "scalar": torch.tensor(2 + 3j),
        "flags": torch.tensor([True, False, True]),
        "learned": torch.randn(4, requires_grad=True),
        "empty": torch.empty(0, 3),
    }
    with opened(tmp_path, device) as cache:
        for key, tensor in tensors.items():
            cache.put(key, tensor.to(device))
    with memlane.Cache(tmp_path, device="cpu") as cache:
        for key, tensor in tensors.items():
            torch.testing.assert_close(torch.from_dlpack(cache.get(key)), tensor, rtol=0, atol=0)
        assert cache.get("absent") is None
        assert cache.contains([b"turned", "absent"]) == [True, False]


def test_a_cache_on_the_cpu_takes_a_tensor_from_a_gpu(tmp_path, gpu):
    tensor = torch.randn(100, 100, device=gpu)
    with opened(tmp_path) as cache:
        cache.put("a", tensor)
        assert torch.equal(torch.from_dlpack(cache.get("a")), tensor.cpu())
        with pytest.raises(memlane.InvalidError, match="isn't the cache's device"):
            cache.put_pages(["b"], [tensor])


def test_a_page_that_was_got_is_a_copy_which_outlives_the_cache(tmp_path):
    with opened(tmp_path) as cache:
        cache.put("a", np.arange(5))
        first = torch.from_dlpack(cache.get("a")).zero_()
        second = np.from_dlpack(cache.get("a"))
    assert (first.tolist(), second.tolist()) == ([0] * 5, [0, 1, 2, 3, 4])


def test_pages_go_from_pieces_into_other_pieces_and_a_missing_one_is_false(tmp_path, device):
    source = random_bytes(3, 4, 1000, device=device)
    target = torch.zeros(4, 4000, dtype=torch.uint8, device=device)
    with opened(tmp_path, device) as cache:
        assert cache.put_pages(["a", "b", "c"], [list(it) for it in source]) == [True] * 3
        assert cache.load_pages(["c", "x", "a", "b"], target) == [True, False, True, True]
        assert torch.equal(target[[2, 3, 0]], source.flatten(1))
        assert torch.equal(torch.from_dlpack(cache.get("b")), source[1].flatten().cpu())
        assert cache.stats().misses == 1


@pytest.mark.parametrize("on_device", [False, True])
def test_spans_are_copied_and_their_owner_is_let_go(tmp_path, device, on_device):
    source = random_bytes(2, 8, 512, device=device if on_device else "cpu")
    target, owner = torch.zeros_like(source), torch.empty(0)
    options, alive = {"owner": owner, "on_device": on_device}, weakref.ref(owner)
    with opened(tmp_path, device) as cache:
        assert cache.put_spans(["a", "b"], spans_of(source), **options).wait() == [True, True]
        call = cache.load_spans(["b", "a"], spans_of(target), **options)
        del owner, options
        assert call.wait() == call.wait() == [True, True]
        assert call.done()
    assert torch.equal(target, source.flip(0))
    gc.collect()
    assert alive() is None


def test_a_put_that_is_only_polled_releases_its_owner(tmp_path):
    page = random_bytes(512)
    with opened(tmp_path) as cache:
        call, alive = cache.put_spans(["a"], spans_of([[page]]), owner=page), weakref.ref(page)
        del page
        while not call.done():
            time.sleep(0.001)
        assert alive() is None
        assert call.wait() == [True]


def test_calls_wait_for_the_work_on_their_stream(tmp_path, gpu):
    pages = torch.zeros(4, 1, 1 << 20, dtype=torch.uint8, device=gpu)
    torch.cuda.synchronize()
    with opened(tmp_path, gpu) as cache, torch.cuda.stream(stream := torch.cuda.Stream()):
        options = {"owner": pages, "on_device": True, "stream": stream.cuda_stream}
        for place, call in enumerate(
            [
                lambda: cache.put_pages(["a"], pages[:1]),
                lambda: cache.put_spans(["b"], spans_of(pages[1:2]), **options).wait(),
                lambda: cache.load_pages(["b"], pages[2:3]),
                lambda: cache.load_spans(["a"], spans_of(pages[3:]), **options).wait(),
            ]
        ):
            torch.cuda._sleep(100_000_000)
            pages[place].fill_(place + 1)
            assert call() == [True]
        assert [it.unique().tolist() for it in pages] == [[1], [2], [2], [1]]


def test_prefixes_holds_and_namespaces(tmp_path):
    keys = [f"page {it}" for it in range(4)]
    with opened(tmp_path, namespace="one") as cache, cache.in_namespace("two") as other:
        cache.put_pages(keys, random_bytes(4, 100))
        other.put(keys[0], torch.ones(1))
        cache.touch(keys)
        cache.remove(keys[2:3])
        assert (cache.longest_prefix(keys), other.longest_prefix(keys)) == (2, 1)
        with cache.hold(keys) as hold:
            assert len(hold) == 2
        hold.release()
        cache.clear()
        assert (cache.contains(keys), other.longest_prefix(keys)) == ([False] * 4, 1)
        assert (cache.namespace, other.namespace, other.device) == ("one", "two", "cpu")


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(memlane.Error):
        memlane.Cache(tmp_path / "absent", device="cpu")
    page, frozen = torch.zeros(8, 8), np.zeros((8, 8), np.float32)
    frozen.flags.writeable = False
    freed = torch.zeros(8, 8)
    freed.untyped_storage().resize_(0)
    with opened(tmp_path) as cache:
        cache.put("a", page)
        for message, call in {
            "bytes or a str": lambda: cache.get(7),
            "list of keys": lambda: cache.contains("abc"),
            "2 keys for 1 pages": lambda: cache.put_pages(["a", "b"], [page]),
            "isn't a tensor": lambda: cache.put("a", [1, 2]),
            "contiguous": lambda: cache.load_pages(["a"], [page.T]),
            "read-only": lambda: cache.load_pages(["a"], [frozen]),
            "negated view": lambda: cache.load_pages(["a"], [torch._neg_view(page)]),
            "no memory behind it": lambda: cache.put("a", freed),
            "can't be memory": lambda: cache.put_spans(["a"], [[(0, 8)]], owner=None),
            "only for spans": lambda: cache.put_spans([], [], owner=None, stream=0),
        }.items():
            with pytest.raises(memlane.InvalidError, match=message):
                call()
    cache.close()
    with pytest.raises(memlane.InvalidError, match="closed"):
        cache.get("a")


def test_ctrl_c_leaves_no_tensor_to_be_written_later(tmp_path):
    source, keys = random_bytes(32, 1 << 20), [str(it) for it in range(32)]
    with opened(tmp_path) as cache:
        cache.put_pages(keys, source)
        target = torch.zeros_like(source)
        with pytest.raises(KeyboardInterrupt):
            call = cache.load_spans(keys, spans_of(target[:, None]), owner=target)
            # The thread gets the GIL only once the wait has released it.
            begin = threading.Event()
            threading.Thread(target=lambda: begin.wait() and interrupt()).start()
            begin.set()
            call.wait()
            threading.Event().wait(30)
        assert call.done() and torch.equal(target, source)


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


EXITS = """
import multiprocessing, os, sys, threading
import numpy as np, memlane

def put(key):
    cache = memlane.Cache(sys.argv[1], disk_budget="256MiB", device="cpu")
    pages = np.ones((16, 1 << 20), np.uint8)
    spans = [[(it.ctypes.data, it.nbytes)] for it in pages]
    cache.put_spans([f"{key} {it}" for it in range(16)], spans, owner=pages)
    # This keeps the cache from ever being dropped.
    threading.Thread(target=lambda it: threading.Event().wait(), args=[cache], daemon=True).start()
    return cache

child = multiprocessing.get_context("fork").Process(target=put, args=["child"])
child.start(), child.join()
cache = put("parent")
cache.flush()
hold = cache.hold(["parent 0"])
if (pid := os.fork()) == 0:
    try:
        cache.get("parent 0")
    except memlane.InvalidError:
        hold.release(), cache.close()
        sys.exit(7)
    sys.exit(1)
assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
cache = put("last")
assert "torch" not in sys.modules
"""


def test_an_exit_flushes_and_a_forked_child_is_refused(tmp_path):
    command = [sys.executable, "-W", "ignore", "-c", EXITS, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")
    with memlane.Cache(tmp_path, device="cpu") as cache:
        for key in ("child", "parent", "last"):
            assert cache.longest_prefix(f"{key} {it}" for it in range(16)) == 16, key
