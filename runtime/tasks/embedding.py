"""The task `sentence-embedding`."""

from functools import cached_property
from typing import Any

import numpy as np

from vkdelegate.runtime.tasks.task import Array, Task
from vkdelegate.runtime.tasks.texts import Texts, as_list, as_text
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.task_model import EmbeddingModel


class Embedder(Task[EmbeddingModel]):
    @cached_property
    def _texts(self) -> Texts:
        return Texts(self.model.tokenization)

    def __call__(self, inputs: Any, *, prompt_name: str | None = None) -> Array:
        prompts, name = self.model.prompts, prompt_name or self.model.default_prompt
        if name and name not in prompts:
            raise InputError(f"the model has no prompt named '{name}'. Its prompts are: {', '.join(prompts) or 'none'}")
        prompt = prompts[name] if name else ""
        rows = self._texts.results([prompt + as_text(text) for text in as_list(inputs)], self.run, self.progress)
        return rows[0] if isinstance(inputs, str) else np.array(rows, np.float32).reshape(-1, self.model.width)
