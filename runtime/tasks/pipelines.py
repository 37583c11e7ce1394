"""Runs the whole task that a file holds."""

import inspect
from typing import Any

from vkdelegate.runtime.program import Program, load
from vkdelegate.runtime.tasks.classification import ImageClassifier, TextClassifier
from vkdelegate.runtime.tasks.ctc_speech import CtcTranscriber
from vkdelegate.runtime.tasks.detection import Detector
from vkdelegate.runtime.tasks.embedding import Embedder
from vkdelegate.runtime.tasks.task import no_progress
from vkdelegate.runtime.tasks.text_to_text import TextToText
from vkdelegate.runtime.tasks.windowed_speech import WindowedTranscriber
from vkdelegate.runtime.vulkan.api import refuse_after_fork
from vkdelegate.serialization import task_model
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.pte import Source
from vkdelegate.shaders.toolchain import Progress

_TASKS: dict[type[task_model.TaskModel], Any] = {
    task_model.EmbeddingModel: Embedder,
    task_model.TextClassModel: TextClassifier,
    task_model.ImageClassModel: ImageClassifier,
    task_model.DetectionModel: Detector,
    task_model.TextToTextModel: TextToText,
    task_model.WindowedSpeechModel: WindowedTranscriber,
    task_model.CtcSpeechModel: CtcTranscriber,
}


class Pipeline:
    """A task on a Vulkan device. Make one with `pipeline`. Threads may share it; their calls take turns."""

    def __init__(self, program: Program, progress: Progress = no_progress) -> None:
        model = task_model.read_task_model(program._file)
        self.program, self.task = program, model.task
        self._steps = _TASKS[type(model)](model, program.run, progress)
        self._options = list(inspect.signature(self._steps).parameters)[1:]

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """What `transformers.pipeline` gives for one input, or for a list of them."""
        options |= options.pop("generate_kwargs", None) or {}
        if options.pop("num_beams", 1) != 1 or options.pop("do_sample", False):
            raise InputError("a pipeline takes the likeliest token at each step. Leave out num_beams and do_sample")
        if unknown := [name for name in options if name not in self._options]:
            raise InputError(f"this model has no option '{unknown[0]}'. Its options are: {', '.join(self._options)}")
        refuse_after_fork()
        with self.program._lock:
            if self.program._state.is_spoiled:  # by an interrupted call, of which no task needs anything
                self.program.reset()
            return self._steps(inputs, **options)

    def close(self) -> None:
        self.program.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def pipeline(model: Program | Source, *, progress: Progress | None = None, **options: Any) -> Pipeline:
    """Open a file from `vkdelegate export --task`, with the `options` of `load`, or take its loaded program.

    `progress(stage, done, total)` is called as long inputs go by.
    """
    if isinstance(model, Program) and options:
        raise InputError(f"the program is loaded already. Give {', '.join(options)} to `load`")
    return Pipeline(model if isinstance(model, Program) else load(model, **options), progress or no_progress)
