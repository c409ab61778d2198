"""The `memlane` command under Python. Its subcommands have their own tests, in `tools/cli`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import memlane

# Like the script that pip writes, it doesn't put the working directory on the path. It finds the
# package through `sys.path` alone, so the other ranks can't rely on the environment to find it.
SCRIPT = f"""
import sys
sys.path.insert(0, {str(Path(memlane.__file__).parents[1])!r})
from memlane.__main__ import main
sys.exit(main())
"""


@pytest.fixture
def start(tmp_path):
    """Starts the command in a folder with a model. Any import of PyTorch or NumPy fails."""
    scripts, blocked, work = (tmp_path / name for name in ("bin", "blocked", "work"))
    for folder in (scripts, blocked, work):
        folder.mkdir()
    (scripts / "command").write_text(SCRIPT)
    for name in ("torch", "numpy"):
        (blocked / f"{name}.py").write_text("raise ImportError('it is not installed')")
    tensors = {f"t{number}": np.full(50_000, number, np.uint8) for number in range(4)}
    save_file(tensors, work / "model.safetensors")
    env = os.environ | {"PYTHONPATH": str(blocked), "MEMLANE_BACKEND": "host"}
    started = []

    def start(*arguments, through=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [*through, sys.executable, scripts / "command", *arguments]
        started.append(subprocess.Popen(command, cwd=work, env=env, text=True, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def finish(process):
    output, errors = process.communicate(timeout=120)
    return process.returncode, output, errors


def report(process):
    status, output, errors = finish(process)
    assert (status, errors) == (0, "")
    return json.loads(output)


def endless_demo(start, **options):
    """Returns the demo, once both of its ranks have opened the model."""
    demo = start("demo", "model.safetensors", "--ranks=2", "--passes=4000000000", **options)
    deadline = time.monotonic() + 120
    while True:
        assert demo.poll() is None and time.monotonic() < deadline
        ranks = psutil.Process(demo.pid).children()
        files = [[it.path for it in rank.open_files()] for rank in ranks]
        if sum(any(path.endswith(".safetensors") for path in it) for it in files) == 2:
            return demo
        time.sleep(0.05)


def test_the_module_runs_as_the_command():
    command = [sys.executable, "-m", "memlane", "--version"]
    assert subprocess.check_output(command, text=True) == f"memlane {memlane.__version__}\n"


def test_doctor_joins_a_group_with_a_second_process(start):
    assert report(start("doctor", ".", "--json"))["collectives"]["groups"]["available"]


def test_ranks_run_the_same_package_whatever_the_working_directory_holds(start, tmp_path):
    for name in ("memlane", "signal"):
        (tmp_path / "work" / f"{name}.py").write_text("raise ImportError('the wrong module')")
    demo = report(start("demo", "model.safetensors", "--ranks", "3", "--json"))
    assert (demo["ranks"], demo["model"]["bytes"]) == (3, 200_000)


def test_cache_shows_what_python_stored(start, tmp_path):
    with memlane.Cache(tmp_path / "kv", device="cpu", disk_budget="8MiB", namespace="m") as cache:
        cache.put("page", np.arange(1000))
    [namespace] = report(start("cache", tmp_path / "kv", "--json"))["namespaces"]
    assert (namespace["name"], namespace["pages"]) == ("m", 1)


def test_a_file_name_need_not_be_utf8(start, tmp_path):
    name = os.fsdecode(b"\xff.safetensors")
    (tmp_path / "work/model.safetensors").rename(tmp_path / "work" / name)
    assert report(start("demo", name, "--ranks=2", "--json"))["model"]["tensors"] == 4


def test_an_error_is_one_line_and_status_1(start):
    for arguments in (["demo", "absent"], ["demo", "--absent"], ["cache", "absent"]):
        status, output, error = finish(start(*arguments))
        assert (status, output, error.count("\n")) == (1, "", 1)
        assert error.startswith("error: ") and "absent" in error


def test_a_closed_pipe_is_no_error(start):
    for arguments in (["--help"], ["demo", "model.safetensors"]):
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer) as pipe:
            assert finish(start(*arguments, stdout=pipe)) == (0, None, "")


def test_no_file_takes_the_place_of_a_closed_standard_stream(start):
    demo = endless_demo(start, through=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])
    assert [os.readlink(f"/proc/{demo.pid}/fd/{it}") for it in range(3)] == [os.devnull] * 3


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_ends_the_demo_and_its_ranks_with_no_traceback(start, send):
    demo = endless_demo(start, start_new_session=True)
    send(demo.pid, signal.SIGINT)
    # The ranks share the demo's standard error, which ends only when they have all exited.
    assert finish(demo) == (-signal.SIGINT, "", "")


def test_an_ignored_interrupt_stays_ignored(start):
    demo = endless_demo(start, through=["sh", "-c", 'trap "" INT; exec "$@"', "sh"])
    demo.send_signal(signal.SIGINT)
    demo.terminate()
    assert finish(demo)[0] == -signal.SIGTERM
