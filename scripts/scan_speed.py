"""Time `predict` from a cold start to its exit, alone or in turns with another checkout. Needs Linux or macOS."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parents[1]


def measure(*words: object) -> str:
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "calfuse", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: {child.args!r}")
    seconds, busy = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:6.1f} s {busy:6.1f} s of CPU {usage.ru_maxrss * 1024 / 1e9:5.1f} GB"


def predict(title: str, source: Path, checkout: Path = HERE) -> None:
    os.environ["PYTHONPATH"] = str(checkout.resolve() / "custom")
    with tempfile.TemporaryDirectory() as output:
        print(f"{title:40}", measure("predict", "--dataset_dir", source, "--output_dir", output), flush=True)


def in_turns(title: str, source: Path, other: Path | None, rounds: int) -> None:
    """A shared machine's speed drifts, so each round times every contender."""
    for _ in range(rounds):
        if other:
            predict(f"{title}, the other checkout", source, other)
        predict(f"{title}, this checkout", source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="Another checkout to time too, which runs its own model.")
    parser.add_argument("--study", type=Path, required=True, help="The folder of one study.")
    parser.add_argument("--scans", type=Path, required=True, help="A folder of volumes, of which the first 5 count.")
    parser.add_argument("--rounds", type=int, default=2, help="For the study.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        predict("A first run, to warm up", arguments.study, arguments.against or HERE)
        in_turns("The study", arguments.study, arguments.against, arguments.rounds)
        (work / "scans").mkdir()
        for path in sorted(arguments.scans.absolute().iterdir())[:5]:
            (work / "scans" / path.name).symlink_to(path)
        in_turns("5 scans", work / "scans", arguments.against, 1)


if __name__ == "__main__":
    main()
