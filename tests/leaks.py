"""Loads a file again and again. A module of its own, so that a fresh process can import it."""

import gc
import os
from pathlib import Path

from vkdelegate.runtime import load


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def cycle(data, x, count):
    """The process's resident bytes after `count` loads and runs, a third of them left to the collector."""
    for number in range(count):
        program = load(data, storage=("buffer", "texture")[number % 2])
        program.run(x)
        if number % 3:
            program.close()
    del program
    gc.collect()
    return resident_bytes()
