"""Installs a serving engine, and runs functions in processes that have it.

An engine gets a folder of its own, with only the packages that its caches and loaders import.
PyTorch and transformers are those of the tests.
"""

import contextlib
import fcntl
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import memlane

# These come without their dependencies, which include another PyTorch and CUDA's kernels.
_BARE = "apache-tvm-ffi==0.1.11 torchvision==0.29.2 xgrammar==0.2.9 loguru"
_BOTH = (
    "aiohttp blake3 einops fastapi jsonschema meteorjson msgspec partial-json-parser "
    "prometheus-client pybase64 pyzmq setproctitle tiktoken uvloop"
)
_PACKAGES = {
    "vllm": (
        f"{_BARE} compressed-tensors==0.20.1",
        f"{_BOTH} cachetools cbor2 cloudpickle llguidance==1.7.* openai oss-harmony py-cpuinfo",
    ),
    "sglang": (
        f"{_BARE} compressed-tensors==0.18.0",
        f"{_BOTH} IPython ninja openai==2.8.0 orjson scipy sentencepiece xxhash zstandard",
    ),
}


def _root():
    if chosen := os.environ.get("MEMLANE_ENGINES"):
        return Path(chosen)
    if target := os.environ.get("CARGO_TARGET_DIR"):
        return Path(target, "python/engines")
    here = Path(__file__).resolve()
    # `cargo xtask test-python` runs a copy of the tests, which is inside the target folder.
    if here.parents[2].name == "installed":
        return here.parents[3] / "engines"
    return here.parents[3] / "target/python/engines"


def _install(engine, version):
    if sys.version_info < (3, 11):
        pytest.skip(f"{engine} needs Python 3.11")
    folder = _root() / f"{engine}-{version}-{sys.implementation.cache_tag}"
    bare, whole = _PACKAGES[engine]
    # Written last, so it tells a whole installation from one that was interrupted.
    record, wanted = folder / "installed.txt", f"{bare}\n{whole}\n"
    if record.exists() and record.read_text() == wanted:
        return folder
    if os.environ.get("HF_HUB_OFFLINE") == "1" or not importlib.util.find_spec("uv"):
        pytest.skip(f"installing {engine} needs uv and a network")
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
        uv += ["--target", folder / "site"]
        subprocess.run([*uv, *whole.split()], check=True)
        subprocess.run([*uv, "--no-deps", f"{engine}=={version}", *bare.split()], check=True)
        record.write_text(wanted)
    return folder


def _entry_points(folder):
    """Declares the entry points of a source tree, as installing it would."""
    package = Path(memlane.__file__).parent
    if list(package.parent.glob("memlane-*.dist-info")):
        return []
    import tomllib

    project = tomllib.loads((package.parent / "pyproject.toml").read_text())["project"]
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    record = folder / "source/memlane-0.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: memlane\nVersion: 0\n")
    (record / "entry_points.txt").write_text("\n".join(lines))
    return [record.parent]


class Failure(Exception):
    """A function has raised in the engine's process. The message is its traceback."""


class Engine:
    """`engine.name(**arguments)` calls that function of `driver`, each time in a new process."""

    def __init__(self, engine, version, driver):
        folder = _install(engine, version)
        here, package = Path(__file__).parent, Path(memlane.__file__).parent
        paths = [folder / "site", package.parent, here, *_entry_points(folder)]
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PATH": f"{folder / 'site/bin'}{os.pathsep}{os.environ['PATH']}",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            # What the engines compile or find out about a model stays beside them.
            "XDG_CACHE_HOME": str(folder / "cache"),
            "SGLANG_CACHE_DIR": str(folder / "cache/sglang"),
            "TORCH_EXTENSIONS_DIR": str(folder / "cache/extensions"),
            # Nothing leaves the machine.
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "SGLANG_HOST_IP": "127.0.0.1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_TARGET_DEVICE": "cpu",
        }
        self._process = subprocess.Popen(
            [sys.executable, here / "forker.py", driver],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __getattr__(self, name):
        def call(**arguments):
            print(json.dumps([name, arguments], default=str), file=self._process.stdin, flush=True)
            answer = self._process.stdout.readline()
            assert answer, "the engine's process has ended; its error is in the captured output"
            has_failed, result = json.loads(answer)
            if has_failed:
                raise Failure(result)
            return result

        return call

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
