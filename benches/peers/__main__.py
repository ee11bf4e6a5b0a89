"""Runs the benchmark, times other libraries on the same cases, and prints our speed-up over them.

    python benches/peers [--cpu] [--plot FILE] [TABLE ...]

It needs PyTorch, and for `algebra` SciPy. `docs/performance.md` says which builds of it, and of NumPy, are the peers.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="use the CPU, and not the GPU")
    parser.add_argument("--speed", type=Path, help="a built benchmark, to run in place of cargo")
    parser.add_argument("--openblas", type=Path, help="a Python whose NumPy has OpenBLAS")
    parser.add_argument("--save", type=Path, help="write every time to this file, as JSON")
    parser.add_argument("--load", type=Path, help="take the times from such a file")
    parser.add_argument("--plot", type=Path, help="draw speed-up against batch size")
    options, tables = parser.parse_known_args()
    times = json.loads(options.load.read_text()) if options.load else measure(options, tables)
    if options.save:
        options.save.write_text(json.dumps(times))
    report.print_tables(times)
    if options.plot:
        report.plot(times, options.plot)


def measure(options: argparse.Namespace, tables: list[str]) -> report.Times:
    import cases  # Only measuring needs PyTorch.

    cargo = ["cargo", "bench", "--bench", "speed", *([] if options.cpu else ["--features", "cuda"]), "--"]
    command = [str(options.speed)] if options.speed else cargo
    with tempfile.TemporaryDirectory() as name:
        subprocess.run([*command, *tables, "--record", name, *(["--cpu"] if options.cpu else [])], check=True)
        lines = (line.split("\t") for line in Path(name, "times").read_text().splitlines())
        ours = {case: float(seconds) for case, seconds in lines}
        peers = cases.Peers("cpu" if options.cpu else "cuda", Path(name), options.openblas)
        times = {
            case: {report.OURS: seconds, **peers.time(case)}
            for case, seconds in ours.items()
            if not case.startswith("dense")
        }
    for case in times:
        if case.startswith("layer"):
            times[case][report.CANDLE] = ours[case.replace("layer", "dense")]
    return times


main()
