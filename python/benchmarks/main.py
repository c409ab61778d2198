"""Suite `torch`: measures each case beside its peer. The two take turns, and each is a median."""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from harness import Failed, Outcome, Row, Settings
from jobs import JOBS, Job, Worker


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench torch", description=__doc__)
    parser.add_argument(
        "--case",
        action="append",
        metavar="NAME",
        help="run only the cases with this in their name; may be repeated, and sets their order",
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="NAME",
        help="leave out the cases with this in their name; may be repeated",
    )
    parser.add_argument("--json", type=Path, help="also write one JSON object a line to this file")
    parser.add_argument("--append", action="store_true", help="keep what that file holds")
    parser.add_argument("--quick", action="store_true", help="fewer repeats of the same cases")
    parser.add_argument(
        "--scale",
        action="append",
        default=[],
        type=scale,
        metavar="[NAME=]SHARE",
        help="shrink the data and budgets to this share, in all cases or those that NAME matches",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=1800,
        metavar="SECONDS",
        help="give up on cases that share their set-up after this long (default: %(default)s)",
    )
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu tries the GPU's cases without one; add a small --scale",
    )
    parser.add_argument("--dir", default="/var/tmp", help="where files go, on a real disk")
    options = parser.parse_args()
    names = [case for job in JOBS for case in job.cases]
    for words in [*(options.case or []), *(words for words, _ in options.scale)]:
        if not any(words in name for name in names):
            parser.error(f"no case matches {words!r}; there are {', '.join(names)}")
    if not Path(options.dir).is_dir():
        parser.error(f"{options.dir} is not a directory")
    return options


def scale(text: str) -> tuple[str, float]:
    words, _, share = text.rpartition("=")
    if not 0 < float(share) <= 1:
        raise argparse.ArgumentTypeError("a share is above 0 and at most 1")
    return words, float(share)


def choose(named: list[str], skipped: list[str]) -> dict[Job, list[str]]:
    """The jobs in the order in which they were named, each with its cases that are wanted."""
    chosen: dict[Job, list[str]] = {}
    for words in named:
        for job, case in ((it, name) for it in JOBS for name in it.cases):
            is_wanted = words in case and not any(it in case for it in skipped)
            if is_wanted and case not in chosen.get(job, []):
                chosen.setdefault(job, []).append(case)
    return chosen


def main() -> int:
    options = parse()
    if options.json and not options.append:
        options.json.write_text("")
    print("Medians, with the spread from least to greatest. Above 1, ours is ahead.\n")
    show("case", "unit", "ours", "spread", "theirs", "spread", "ratio", "rounds", "peer")
    failed = []
    with ExitStack() as everything:
        started = []
        for job, cases in choose(options.case or [""], options.skip).items():
            own = everything.enter_context(ExitStack())
            folder = own.enter_context(
                tempfile.TemporaryDirectory("", "memlane-bench-", options.dir)
            )
            settings = Settings(
                options.quick, Path(folder), options.device, tuple(cases), tuple(options.scale)
            )
            worker = Worker(job, settings, options.timeout)
            own.callback(worker.stop)
            started.append((worker, own))
        for worker, _ in started:
            worker.get_ready()
        for worker, own in started:
            with own:
                for outcome in worker.outcomes():
                    report(outcome, options.json)
                    if isinstance(outcome, Failed):
                        failed.append(outcome.case)
    if failed:
        print("error: failed:", ", ".join(failed), file=sys.stderr)
    return 1 if failed else 0


def report(outcome: Outcome, file: Path | None) -> None:
    case = f"torch:{outcome.case}"
    if not isinstance(outcome, Row):
        verdict = "FAILED" if isinstance(outcome, Failed) else "skipped"
        print(f"{case:38} {verdict}: {outcome.why}", flush=True)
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
