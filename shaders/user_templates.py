"""Renders a user's own jinja2 template, so that a compiler's messages give the template's lines."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.sandbox import SandboxedEnvironment

from vkdelegate.serialization.errors import ToolchainError


class _LineMarks(Extension):
    """Ends each line of text with its number."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type == "data":
                *lines, rest = token.value.split("\n")
                marked = "".join(f"{line}\0{number}\n" for number, line in enumerate(lines, token.lineno))
                token = Token(token.lineno, token.type, marked + rest)
            yield token


_environment = SandboxedEnvironment(
    undefined=jinja2.StrictUndefined, extensions=[_LineMarks], keep_trailing_newline=True
)


def render_user_template(text: str, name: str, variables: Mapping[str, Any]) -> str:
    try:
        rendered = _environment.from_string(text + "\n").render(variables)
    except jinja2.TemplateSyntaxError as error:
        raise ToolchainError(f"{name}, line {error.lineno}: {error.message}") from error
    except jinja2.TemplateError as error:
        raise ToolchainError(f"{name}: {error}. Its variables are: {', '.join(variables) or 'none'}") from error
    lines: list[str] = []
    expected, is_continued = 0, False
    for line in rendered.splitlines():
        code, _, mark = line.partition("\0")
        number = int(mark or expected)
        # Nothing but comments may come before #version, so numbering starts after it.
        if code.lstrip().startswith("#version"):
            lines, number = [], -1
        elif code.strip() and number != expected and not is_continued:
            lines.append(f"#line {number}")
        elif number != expected:
            number = expected
        lines.append(code)
        expected, is_continued = number + 1, code.endswith("\\")
    return "\n".join(lines) + "\n"


def without_comments(text: str) -> str:
    return re.sub(r"//[^\n]*|/\*.*?\*/", lambda comment: " " + "\n" * comment[0].count("\n"), text, flags=re.S)


def evaluate_expression(text: str, variables: Mapping[str, Any]) -> Any:
    value: Any = _environment.compile_expression(text, undefined_to_none=False)(variables)
    return value + 0  # raises for an undefined name
