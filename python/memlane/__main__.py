"""The `memlane` command, which is also `python -m memlane`. It doesn't need PyTorch.

The command is written in Rust. This module only makes the process behave like the native binary.
"""

import os
import signal
import sys

from ._native import run_command


def main() -> int:
    """Runs the command with this process's arguments, and returns its exit status."""
    # Python's handler only sets a flag, which nothing reads until the command has finished.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _open_standard_streams()
    # With `-m`, a file in the working directory could replace a module in the other ranks.
    relaunch = f"import sys; sys.path[:] = {sys.path!a}; from memlane.__main__ import main; "
    return run_command(sys.argv[1:], sys.executable, ["-c", relaunch + "sys.exit(main())"])


def _open_standard_streams() -> None:
    """If one were closed, a cache's file could take its descriptor and receive the report."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


if __name__ == "__main__":
    sys.exit(main())
