"""The task `text2text-generation`."""

import logging
from functools import cached_property
from typing import Any

import numpy as np

from vkdelegate.runtime.tasks.answers import Answer, likeliest
from vkdelegate.runtime.tasks.task import Task
from vkdelegate.runtime.tasks.texts import Texts, as_list, tidied
from vkdelegate.serialization.task_model import TextToTextModel

_log = logging.getLogger("vkdelegate")


class TextToText(Task[TextToTextModel]):
    @cached_property
    def texts(self) -> Texts:
        return Texts(self.model.tokenization)

    def __call__(self, inputs: Any, *, max_new_tokens: int | None = None) -> Any:
        def respond(text: Any) -> dict[str, str]:
            answer = self.answer(self.texts.tokens_of(text), max_new_tokens)
            if not answer.has_stopped and len(answer.new_tokens) != max_new_tokens:
                is_full = len(answer.tokens) == self.model.decoding.context
                fix = "Export with a larger --length" if is_full else "Give a larger max_new_tokens"
                _log.warning("The answer is cut at %d tokens. %s for more", len(answer.new_tokens), fix)
            text = self.texts.tokenizer.decode(answer.tokens)
            return {"generated_text": tidied(text) if self.model.tidies_spaces else text}

        return self.each(as_list(inputs), respond, "Answering")

    def answer(self, source: list[int], most: int | None) -> Answer:
        answer = Answer(self.run, self.model.decoding, [self.model.decoding.start_token], most)
        self.run(np.array([source]), method="encode")
        while not answer.is_whole:
            answer.tokens.append(likeliest(answer.allowed_logits()))
        return answer
