"""Loads and runs seeded mutations of valid files, under caps on memory and time.

python tests/fuzz.py [--count N] [--seed S]
"""

import argparse
import faulthandler
import logging
import random
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from vkdelegate.runtime import VkDelegateError, load
from vkdelegate.serialization.files import with_checksum
from vkdelegate.serialization.payload import Payload
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.tables import schema

SECONDS_EACH = 30
MEMORY_BYTES = 2 << 30
INPUTS = np.arange(3), np.ones((3, 8), np.float32)


def write_valid_files(folder):
    """From `export`, from ExecuTorch's own flow, and from `export` with a CPU operator."""
    import torch
    from executorch.exir import to_edge_transform_and_lower

    from support import exported_bytes
    from vkdelegate.partitioner import VulkanPartitioner

    class Model(torch.nn.Module):
        def __init__(self, leaves_gpu=False):
            super().__init__()
            self.table, self.layer, self.leaves_gpu = torch.nn.Embedding(5, 8), torch.nn.Linear(8, 8), leaves_gpu

        def forward(self, ids, x):
            y = self.layer(self.table(ids) + x)
            return y.double().sin().float() + 1 if self.leaves_gpu else y.softmax(1), x

    inputs, dynamic = tuple(map(torch.from_numpy, INPUTS)), [{0: torch.export.Dim("rows", max=9)}] * 2
    (folder / "export.pte").write_bytes(exported_bytes(Model(), *inputs, dynamic=dynamic, targets=()))
    (folder / "mixed.pte").write_bytes(exported_bytes(Model(leaves_gpu=True), *inputs))
    exported = torch.export.export(Model(), inputs, dynamic_shapes=dynamic)
    lowered = to_edge_transform_and_lower(exported, partitioner=[VulkanPartitioner(targets=None)])
    (folder / "partitioner.pte").write_bytes(lowered.to_executorch().buffer)


def mutate(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 1, 2, 8])):
        # ExecuTorch's own tables, at the start, have the least protection.
        at = generator.randrange(min(len(data), generator.choice([1500, len(data)])) or 1)
        match generator.randrange(8):
            case 0:
                del data[at:]
            case 1:
                data[at:at] = generator.randbytes(generator.randrange(1, 9))
            case 2 | 3:
                word = generator.choice([0, 1, 2, 8, 255, 2**31 - 1, 2**31, 2**32 - 1])
                data[at & ~3 : (at & ~3) + 4] = word.to_bytes(4, "little")
            case _:
                data[at : at + 1] = bytes(byte ^ 1 << generator.randrange(8) for byte in data[at : at + 1])
    return bytes(data)


def run_file(data):
    with load(data) as program:
        return program.run(*INPUTS)


def attempt(name, data, expected, generator):
    if name == "graph":
        # With a checksum that agrees, so that the checks behind it are reached.
        Payload(with_checksum(schema("payload").encode({"graph": mutate(data, generator)}))).graph()
        return "accepted"
    results = run_file(mutate(data, generator))
    is_same = len(results) == len(expected) and all(map(np.array_equal, results, expected))
    assert is_same or name == "partitioner", "a file with checksums throughout gave a different result"
    return "unchanged" if is_same else "different"


def run_mutations(folder, count, seed):
    logging.disable(logging.CRITICAL)
    files = {path.stem: path.read_bytes() for path in sorted(folder.glob("*.pte"))}
    expected = {name: run_file(data) for name, data in files.items()}
    files["graph"] = Payload(ProgramFile(files["export"]).methods["forward"].calls[0].payload).graph_bytes
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    outcomes = Counter()
    for number in range(count):
        name = list(files)[number % len(files)]
        print(f"mutation {number} of {name}", file=sys.stderr)
        faulthandler.dump_traceback_later(SECONDS_EACH, exit=True)
        try:
            outcomes[attempt(name, files[name], expected.get(name), random.Random(f"{seed} {number}"))] += 1
        except VkDelegateError as error:
            outcomes[type(error).__name__] += 1
    faulthandler.cancel_dump_traceback_later()
    print(", ".join(f"{number} {outcome}" for outcome, number in outcomes.most_common()))


def fuzz(count, seed):
    """The mutations run in a process of their own, so that a crash is a result."""
    with tempfile.TemporaryDirectory() as folder:
        write_valid_files(Path(folder))
        arguments = ["--count", str(count), "--seed", str(seed), "--folder", folder]
        result = subprocess.run(
            [sys.executable, __file__, *arguments], capture_output=True, text=True, errors="replace"
        )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        run_mutations(options.folder, options.count, options.seed)
    else:
        print(fuzz(options.count, options.seed), end="")
