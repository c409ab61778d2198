import os
import re
from collections import Counter

import pytest
import torch
import upstream
from ranks import Ranks


@pytest.mark.slow
def test_pytorchs_own_distributed_tests_pass(tmp_path, capsys):
    """`MEMLANE_UPSTREAM` is a pattern that picks some of them."""
    pytest.importorskip("expecttest")
    outcomes, failures, pattern = Counter(), [], os.environ.get("MEMLANE_UPSTREAM", "")
    with Ranks(upstream.SIZE) as ranks:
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
        print(f"\nPyTorch {torch.__version__}'s distributed tests:")
        for outcome, count in outcomes.most_common():
            print(f"{count:5} {outcome}")
    assert not failures, "\n\n".join(failures)
    assert outcomes["passed"] >= (1 if pattern else 100)
