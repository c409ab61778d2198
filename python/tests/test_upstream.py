import os
import re
from collections import Counter

import pytest
import torch
import upstream
from ranks import Ranks, pass_for_a_host


@pytest.mark.slow
@pytest.mark.parametrize("route", ["one host", "two hosts"])
def test_pytorchs_own_distributed_tests_pass(route, tmp_path, capsys, request):
    """`MEMLANE_UPSTREAM` is a pattern that picks some of them."""
    pytest.importorskip("expecttest")
    outcomes, failures, pattern = Counter(), [], os.environ.get("MEMLANE_UPSTREAM", "")
    if route == "two hosts":
        request.getfixturevalue("gpu")
    with Ranks(2 if route == "two hosts" else 4) as ranks:
        ranks.alone(upstream.set_size, ranks.size)
        if route == "two hosts":
            ranks.alone(pass_for_a_host)
        for name in filter(re.compile(pattern).search, ranks.alone(upstream.names)[0]):
            for directory in ("barrier", "test_dir"):
                (tmp_path / name / directory).mkdir(parents=True)
            try:
                reasons = ranks.alone(upstream.run, name, str(tmp_path / name))
                skipped = next(filter(None, reasons), None)
                outcomes[f"skipped: {skipped}" if skipped else "passed"] += 1
            except AssertionError as failure:
                outcomes["failed"] += 1
                failures.append(f"{name}\n{failure}")
    with capsys.disabled():
        print(f"\nPyTorch {torch.__version__}'s distributed tests, on {route}:")
        for outcome, count in outcomes.most_common():
            print(f"{count:5} {outcome}")
    assert not failures, "\n\n".join(failures)
    assert outcomes["passed"] >= (1 if pattern else 100)
