"""Activations that are kept in 3-D images. An image holds the bytes that a buffer would, row by row."""

from collections.abc import Collection
from dataclasses import dataclass

from vkdelegate.compiler.ir.expressions import Tensor
from vkdelegate.compiler.ir.layout import Storages
from vkdelegate.serialization.target import Target

_WORDS = {"uint": 1, "uvec2": 2, "uvec4": 4}
_SIDES = (16, 64, 256)
_MAX_WRITTEN = 4  # the storage images that Vulkan promises to a shader


@dataclass(frozen=True)
class ImageLayout:
    words: int  # in a texel: every device can store to images of 1 and of 4
    side: int  # the width and the height
    depth: int


class Images:
    """A tensor becomes an image when its kernel is generated, because a texel can only be written whole."""

    def __init__(self, eligible: Collection[Tensor], storages: Storages, target: Target) -> None:
        self.layouts: dict[Tensor, ImageLayout] = {}
        self._eligible, self._storages, self._limit = eligible, storages, target.max_image_extent

    def claim(self, tensor: Tensor, element: str, already_written: int) -> bool:
        """Whether `tensor`, which is written in whole `element`s, is an image."""
        if tensor in self._eligible and tensor not in self.layouts and already_written < _MAX_WRITTEN:
            words = 4 if element == "uvec4" else 1
            texels = self._storages[tensor].size // (4 * words)
            layouts = (ImageLayout(words, side, -(-texels // side**2)) for side in _SIDES)
            if layout := next((item for item in layouts if max(item.side, item.depth) <= self._limit), None):
                self.layouts[tensor] = layout
        return tensor in self.layouts


class ImageAccess:
    """Declares an image, and the functions that treat it as an array."""

    def __init__(self, layout: ImageLayout, binding: int, declarations: dict[str, str]) -> None:
        self._layout, self._binding, self._declarations = layout, binding, declarations
        self._name = f"image{binding}"

    def _texel(self, number: str) -> str:
        return f"texel_at({number}, {self._layout.side})"

    def reader(self, element: str) -> str:
        name, words = self._name, _WORDS[element]
        self._declarations[name] = f"layout(binding = {self._binding}) uniform utexture3D {name};"
        if self._layout.words == 1:
            parts = [f"texelFetch({name}, {self._texel(f'at * {words} + {n}')}, 0).x" for n in range(words)]
        else:
            texel = f"texelFetch({name}, {self._texel(f'udiv(at, {4 // words})')}, 0)"
            parts = [texel] if words == 4 else [f"{texel}[(at * {words} + {n}) & 3]" for n in range(words)]
        function = f"read_{name}_{element}"
        self._declarations[function] = f"{element} {function}(int at) {{ return {element}({', '.join(parts)}); }}"
        return function

    def writer(self, element: str) -> str:
        name, words, is_wide = self._name, _WORDS[element], self._layout.words == 4
        texel_format = "rgba32ui" if is_wide else "r32ui"
        self._declarations[name] = (
            f"layout(binding = {self._binding}, {texel_format}) uniform writeonly uimage3D {name};"
        )
        parts = {f"at * {words} + {n}": f"uvec4(value.{axis})" for n, axis in enumerate("xy"[:words])}
        stores = [
            f"imageStore({name}, {self._texel(number)}, {value});"
            for number, value in ({"at": "value"} if is_wide else parts).items()
        ]
        self._declarations[f"write_{name}"] = f"void write_{name}(int at, {element} value) {{ {' '.join(stores)} }}"
        return f"write_{name}"
