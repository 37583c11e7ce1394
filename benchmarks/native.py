"""Loads and runs one model with the native library and with the Python runtime, each in a process of its own.

    python benchmarks/native.py build/vkdelegate-run model.pte input.npy

The model first gets a stored plan for this device. Each is measured on its second start, when its caches are warm.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_PYTHON_RUNNER = """
import statistics, sys, time
import numpy as np
from vkdelegate.runtime import load

def timed(action):
    start = time.perf_counter()
    return action(), (time.perf_counter() - start) * 1e3

program, loading = timed(lambda: load(sys.argv[2]))
inputs = list(map(np.load, sys.argv[3:]))
times = [timed(lambda: program.run(*inputs))[1] for _ in range(1 + int(sys.argv[1]))]
print(f"Loaded in {loading} ms, median {statistics.median(times[1:])} ms")
"""


def measure(command: list[str]) -> list[float]:
    """Milliseconds to load and to run, and the peak of resident memory in MB."""
    subprocess.run(command, check=True, capture_output=True)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read() if process.stdout else ""
        peak_kilobytes = os.wait4(process.pid, 0)[2].ru_maxrss
    return [*map(float, re.findall(r"(?: in|median) (\S+) ms", printed)), peak_kilobytes / 1024]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runner", help="vkdelegate-run")
    parser.add_argument("model")
    parser.add_argument("inputs", nargs="*")
    parser.add_argument("--runs", default="100")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target, model = Path(folder, "device.json"), str(Path(folder, "model.pte"))
        target.write_bytes(subprocess.check_output([given.runner, "--target-json"]))
        pack = [sys.executable, "-m", "vkdelegate.tools.cli", "pack", given.model, f"--target={target}", "-o", model]
        subprocess.run(pack, check=True, stdout=subprocess.DEVNULL)
        commands = {
            "native": [given.runner, model, *given.inputs, "--repeat", given.runs, "--cache", folder],
            "Python": [sys.executable, "-c", _PYTHON_RUNNER, given.runs, model, *given.inputs],
        }
        for name, command in commands.items():
            print("{}: loads in {:.0f} ms, runs in {:.3f} ms, and peaks at {:.0f} MB".format(name, *measure(command)))


if __name__ == "__main__":
    main()
