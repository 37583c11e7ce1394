"""Renders a model's chat template. It comes from a file, so it runs in jinja2's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.text_model import TextModel

Messages = Sequence[Mapping[str, Any]]


class _GenerationBlocks(Extension):
    """`{% generation %}` marks what an assistant says, for training. Here it is just its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """jinja2's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def render_chat(model: TextModel, messages: Messages) -> str:
    if not model.chat_template:
        raise InputError("the model has no chat template. Give the prompt as plain text, without chat")
    extensions = ["jinja2.ext.loopcontrols", _GenerationBlocks]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    conversation = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
    try:
        template = environment.from_string(model.chat_template)
        return template.render({**model.special_tokens, **helpers, **conversation})
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"the model's chat template failed: {error}") from error
