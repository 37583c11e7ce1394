"""tasks_v1.zip has a file of each task, from the random models of the tasks' tests, and the answer that it gave."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from task_models import assert_same

from support import quick
from vkdelegate.runtime import generate, load, pipeline

TEXT = "the cat sat on the mat"
PHOTO = (np.arange(40 * 48 * 3).reshape(40, 48, 3) * 7 % 256).astype(np.uint8)
SOUND = np.sin(np.arange(12_000, dtype=np.float32) ** 1.5 / 300)
CALLS = {
    "sentence-embedding": lambda task: task(TEXT).tolist(),
    "text-classification": lambda task: task(TEXT, top_k=None),
    "text2text-generation": lambda task: task(TEXT),
    "image-classification": lambda task: task(PHOTO),
    "object-detection": lambda task: task(PHOTO, threshold=0),
    "ctc-speech": lambda task: task(SOUND),
    "windowed-speech": lambda task: task(SOUND, max_new_tokens=12),
}


def answer_of(name, file):
    if name in CALLS:
        with pipeline(file) as task:
            return CALLS[name](task)
    with load(file) as program:
        samplers = {}, {"temperature": 0.8, "top_p": 0.9, "seed": 1}
        return ["".join(generate(program, TEXT, max_new_tokens=8, **settings)) for settings in samplers]


@pytest.mark.parametrize("name", quick([*CALLS, "text-generation"], "sentence-embedding", "text-generation"))
def test_a_file_of_version_1_gives_its_answer(name):
    with zipfile.ZipFile(Path(__file__).with_name("tasks_v1.zip")) as samples:
        assert_same(answer_of(name, samples.read(f"{name}.pte")), json.loads(samples.read(f"{name}.json")))
