"""Builds native/, and drives its programs. scripts/test-native may name a build of its own."""

import fcntl
import os
import subprocess
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

from support import ROOT, to_numpy

STATUSES = "ok", "bad argument", "bad file", "unsupported", "no device", "no plan", "no memory", "lost", "failed"
VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
}
if os.environ.get("VKDELEGATE_NATIVE_SANITIZED"):
    del VALIDATION["VK_LAYER_ENABLES"]  # the layer's checks of synchronization leak


@pytest.fixture(scope="session")
def build():
    folder = Path(os.environ.get("VKDELEGATE_NATIVE_BUILD", ROOT / "build/native"))
    folder.mkdir(parents=True, exist_ok=True)
    executorch = resources.files("executorch.exir").parent / "share/cmake"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against pytest's other workers
        options = "-DVKDELEGATE_TESTS=ON", f"-Dexecutorch_DIR={executorch}"
        subprocess.run(["cmake", "-S", ROOT / "native", "-B", folder, *options], check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
    return folder


class Native:
    def __init__(self, build, folder):
        self.build, self.folder, self._count = build, folder, 0

    def path(self, suffix=""):
        self._count += 1
        return self.folder / f"{self._count}-{suffix}"

    def file(self, data):
        (path := self.path("model.pte")).write_bytes(data)
        return path

    def arrays(self, inputs):
        """Text, such as "@0" for the last run's first output, stays as it is."""
        paths = [x if isinstance(x, str) else self.path("input.npy") for x in inputs]
        for path, value in zip(paths, inputs):
            if isinstance(path, Path):
                np.save(path, to_numpy(value))
        return paths

    def results(self, prefix):
        count = len(list(self.folder.glob(f"{prefix.name}*.npy")))
        return [np.load(f"{prefix}{n}.npy") for n in range(count)]

    def start(self, program, *arguments, lines=(), environment=None):
        """Under the validation layers, whose messages fail the test, as do a crash and a sanitizer's."""
        validation = VALIDATION if os.environ["VKDELEGATE_VALIDATE"] == "1" else {}
        result = subprocess.run(
            [self.build / program, *map(str, arguments)],
            input="".join("\t".join(map(str, words)) + "\n" for words in lines),
            env=os.environ | validation | (environment or {}),
            capture_output=True,
            text=True,
            errors="replace",
        )
        printed = result.stdout + result.stderr
        assert result.returncode in (0, 1, 2), printed
        assert not any(word in printed for word in ("Validation ", "Sanitizer", "runtime error")), printed
        return result

    def play(self, *steps, environment=None):
        """Steps are those of replay.cpp, but a run is its method and its inputs.

        Each gives the outputs and mutated inputs of a run, the chosen plan's name, or "status: message".
        """
        prefixes = [self.path("output") if step[0] == "run" else None for step in steps]
        lines = [
            (*step[:2], prefix, *self.arrays(step[2:])) if prefix else step for step, prefix in zip(steps, prefixes)
        ]
        result = self.start("replay", lines=lines, environment=environment)
        answers = [line.split("\t") for line in result.stdout.splitlines()]
        assert result.returncode == 0 and len(answers) == len(steps), result.stderr
        return [
            f"{STATUSES[int(status)]}: {text}" if int(status) else self.results(prefix) if prefix else text
            for (status, text), prefix in zip(answers, prefixes)
        ]

    def faulty(self, **settings):
        """An environment for faulty_loader.cpp."""
        listing = subprocess.run(["cc", "-print-file-name=libvulkan.so.1"], capture_output=True, text=True)
        loader = {"LD_LIBRARY_PATH": str(self.build / "faulty"), "REAL_LOADER": listing.stdout.strip()}
        return loader | {name: str(value) for name, value in settings.items()}


@pytest.fixture
def native(build, tmp_path):
    return Native(build, tmp_path)
