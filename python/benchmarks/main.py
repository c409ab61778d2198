"""Suite `torch`: measures each case beside its peer. The two take turns, and each is a median."""

import argparse
import importlib
import json
import statistics
import sys
import tempfile
import traceback
from pathlib import Path

from harness import Row, Settings, Skipped

MODULES = ("offload", "sleep_wake", "collectives")


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench torch", description=__doc__)
    parser.add_argument(
        "--case", action="append", help="run only the cases with this in their name"
    )
    parser.add_argument("--json", type=Path, help="also write one JSON object a line to this file")
    parser.add_argument("--append", action="store_true", help="keep what that file holds")
    parser.add_argument("--quick", action="store_true", help="fewer repeats of the same cases")
    parser.add_argument("--dir", default="/var/tmp", help="where files go, on a real disk")
    options = parser.parse_args()
    if options.json and not options.append:
        options.json.write_text("")

    def wants(case: str) -> bool:
        return any(words in case for words in options.case or [""])

    print("Medians, with the spread from least to greatest. Above 1, ours is ahead.\n")
    show("case", "unit", "ours", "spread", "theirs", "spread", "ratio", "rounds", "peer")
    count, failed = 0, []
    for name in MODULES:
        try:
            with tempfile.TemporaryDirectory(prefix="memlane-bench-", dir=options.dir) as folder:
                settings = Settings(options.quick, Path(folder), wants)
                for outcome in importlib.import_module(name).cases(settings):
                    report(outcome, options.json)
                    count += 1
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed or not (count or options.append):
        print(
            "error:",
            f"failed: {', '.join(failed)}" if failed else "no case matches",
            file=sys.stderr,
        )
        return 1
    return 0


def report(outcome: Row | Skipped, file: Path | None) -> None:
    case = f"torch:{outcome.case}"
    if isinstance(outcome, Skipped):
        print(f"{case:38} skipped: {outcome.why}", flush=True)
        return
    ours, theirs = (statistics.median(side) for side in (outcome.ours, outcome.theirs))
    figures = [
        text
        for side, median in ((outcome.ours, ours), (outcome.theirs, theirs))
        for text in (f"{median:.2f}", f"{(max(side) - min(side)) / median:.0%}")
    ]
    show(case, outcome.unit, *figures, f"{outcome.ratio():.3f}", len(outcome.ours), outcome.peer)
    if file is not None:
        line = {"suite": "torch", "case": outcome.case, "unit": outcome.unit, "ours": ours}
        with file.open("a") as lines:
            print(json.dumps(line | {"peer": outcome.peer, "theirs": theirs}), file=lines)


def show(*cells: object) -> None:
    print("{:38} {:5} {:>9} {:>6} {:>9} {:>6} {:>6} {:>6}  {}".format(*cells), flush=True)


if __name__ == "__main__":
    sys.exit(main())
