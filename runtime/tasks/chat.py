"""Renders a model's chat template. It comes from a file, so it runs in jinja2's sandbox."""

import json
import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.text_model import TextModel

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]  # JSON schemas of functions

_log = logging.getLogger("vkdelegate")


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


def _with_plain_content(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Most templates would print a list of parts as Python does."""
    parts = message.get("content")
    if not isinstance(parts, list | tuple):
        return message
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    for part, text in zip(parts, texts):
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise InputError(
                f'a message has a part of type {kind!r} with no text. Give {{"type": "text", "text": ...}}'
            )
    return {**message, "content": "".join(map(str, texts))}


def render_chat(model: TextModel, messages: Messages, tools: Tools | None = None) -> str:
    source = (model.tool_template if tools else None) or model.chat_template
    if not source:
        raise InputError("the model has no chat template. Give the prompt as plain text, without chat")
    if tools and not all(isinstance(tool, Mapping) for tool in tools):
        raise InputError("tools takes a list of JSON schemas, each as a dict")
    if tools and "tools" not in source:
        _log.warning("The model's chat template has no place for tools, so the model is not told of them")
    messages = list(map(_with_plain_content, messages))
    extensions = ["jinja2.ext.loopcontrols", _GenerationBlocks]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    conversation = {"messages": messages, "tools": tools or None, "documents": None, "add_generation_prompt": True}
    try:
        template = environment.from_string(source)
        return template.render({**model.special_tokens, **helpers, **conversation})
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"the model's chat template failed: {error}") from error
