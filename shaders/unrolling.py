"""Writes out a shader's `[[unroll]]` loops, for drivers that put an array in memory as soon as a loop indexes it.

It reads only the GLSL that our own templates hold. A loop of any other form is left to the driver.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

_COMMENT = re.compile(r"//.*")
_DEFINITION = re.compile(r"(?m)^#define (\w+) (.*)\n")
_LOOP = re.compile(r"\[\[unroll\]\] for \(int (\w+) = (\d+); \1 < ([^;]+); \1\+\+\)")
_HEADER = re.compile(r"\s*(?:\[\[\w+\]\] )?(?:for|if) (?=\()")
_ELSE = re.compile(r"\s*else\b")
_JUMP = re.compile(r"\b(?:break|continue)\b")
_CLOSERS = {"(": ")", "{": "}"}
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


def unrolled(source: str) -> str:
    source = _COMMENT.sub("", source)
    while looping := next((found for found in _DEFINITION.finditer(source) if "[[unroll]]" in found[2]), None):
        source = re.sub(rf"\b{looping[1]}\b", looping[2], source.replace(looping[0], ""))
    return _written_out(source, dict(_DEFINITION.findall(source)))


def _written_out(code: str, macros: Mapping[str, str]) -> str:
    parts, done = list[str](), 0
    while loop := _LOOP.search(code, done):
        end = _statement_end(code, loop.end())
        (counter, first, bound), body = loop.groups(), _written_out(code[loop.end() : end], macros)
        if (stop := _value(bound, macros)) is None or _JUMP.search(body):
            parts += code[done : loop.end()], body
        else:
            rounds = (f"\n{{ const int {counter} = {number};{body} }}" for number in range(int(first), stop))
            parts += code[done : loop.start()], "{", *rounds, "}"
        done = end
    return "".join([*parts, code[done:]])


def _statement_end(code: str, start: int) -> int:
    if header := _HEADER.match(code, start):
        end = _statement_end(code, _after_closer(code, header.end()))
        otherwise = _ELSE.match(code, end) if header[0].endswith("if ") else None
        return _statement_end(code, otherwise.end()) if otherwise else end
    start = len(code) - len(code[start:].lstrip())
    return _after_closer(code, start) if code[start] == "{" else code.index(";", start) + 1


def _after_closer(code: str, start: int) -> int:
    opener, depth = code[start], 0
    for place in range(start, len(code)):
        depth += (code[place] == opener) - (code[place] == _CLOSERS[opener])
        if not depth:
            return place + 1
    raise AssertionError(f"nothing closes {code[start:][:40]}")


def _value(expression: str, macros: Mapping[str, str]) -> int | None:
    """None unless it is arithmetic on numbers."""

    def expanded(text: str) -> str:
        return re.sub(r"\w+", lambda name: expanded(macros[name[0]]) if name[0] in macros else name[0], text)

    def evaluate(node: Any) -> int:
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        return _ARITHMETIC[type(node.op)](evaluate(node.left), evaluate(node.right))

    try:
        return evaluate(ast.parse(expanded(expression).strip(), mode="eval").body)
    except (SyntaxError, AttributeError, KeyError):
        return None
