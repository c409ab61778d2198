"""Imports a driver once, which takes long, and forks for each call that comes on standard input."""

import importlib
import json
import os
import signal
import sys
import traceback

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
driver = importlib.import_module(sys.argv[1])

for line in sys.stdin:
    name, arguments = json.loads(line)
    if not (child := os.fork()):
        signal.alarm(240)
        try:
            answer = json.dumps([False, getattr(driver, name)(**arguments)])
        except BaseException:
            answer = json.dumps([True, traceback.format_exc()])
        print(answer, file=answers, flush=True)
        os._exit(0)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        print(json.dumps([True, f"the process ended with {status}"]), file=answers, flush=True)
