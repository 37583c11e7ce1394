"""Complex arithmetic in terms of real and imaginary parts. Each formula serves only where something is complex."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vkdelegate.backend import spectra

_aten = torch.ops.aten
Formula = Callable[..., Any]

FORMULAS: dict[Any, Formula] = dict(spectra.FORMULAS)


@torch.library.custom_op("vkdelegate::hypot", mutates_args=())
def _hypot(real: Tensor, imag: Tensor) -> Tensor:
    """ATen's is outside its core, so ExecuTorch's checks would refuse it."""
    return torch.hypot(real, imag).contiguous()


_hypot.register_fake(lambda real, imag: real.new_empty(real.shape))


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or getattr(getattr(value, "dtype", value), "is_complex", False) is True


def _formula(*overloads: Any) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        def if_complex(*args: Any, **kwargs: Any) -> Any:
            return formula(*args, **kwargs) if any(map(_is_complex, tree_leaves((args, kwargs)))) else NotImplemented

        FORMULAS.update(dict.fromkeys(overloads, if_complex))
        return formula

    return register


def _parts(z: Any) -> tuple[Any, Any]:
    if not isinstance(z, Tensor):
        return z.real, z.imag
    if not z.is_complex():
        return z, torch.zeros_like(z)
    pairs = spectra.as_pairs(z)
    return pairs[..., 0], pairs[..., 1]


def _joined(real: Tensor, imag: Tensor) -> Tensor:
    dtype = torch.result_type(real, imag) if real.is_floating_point() else torch.float32
    return torch.complex(real.to(dtype), imag.to(dtype))


def _bilinear(product: Formula, a: Any, b: Any) -> Tensor:
    if not _is_complex(a):
        return _joined(*(product(a, part) for part in _parts(b)))
    if not _is_complex(b):
        return _joined(*(product(part, b) for part in _parts(a)))
    (p, q), (r, s) = _parts(a), _parts(b)
    return _joined(product(p, r) - product(q, s), product(p, s) + product(q, r))


_formula(_aten.mul.Tensor, _aten.mul.Scalar)(partial(_bilinear, torch.mul))
_formula(_aten.matmul.default, _aten.mm.default, _aten.bmm.default, _aten.mv.default)(partial(_bilinear, torch.matmul))


@_formula(_aten.add.Tensor, _aten.add.Scalar)
def _add(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return _joined(*map(torch.add, _parts(a), _parts(b if alpha == 1 else b * alpha)))


@_formula(_aten.reciprocal.default)
def _reciprocal(z: Tensor) -> Tensor:
    length = _length(z)  # its square might overflow
    real, imag = (part / length / length for part in _parts(z))
    return _joined(real, -imag)


@_formula(_aten.div.Tensor, _aten.div.Scalar)
def _divide(a: Any, b: Any) -> Tensor:
    if not _is_complex(b):
        return _joined(*(part / b for part in _parts(a)))
    return _bilinear(torch.mul, a, _reciprocal(b) if isinstance(b, Tensor) else 1 / b)


@_formula(_aten.abs.default)
def _length(z: Tensor) -> Tensor:
    length: Tensor = _hypot(*_parts(z))
    return length


def _angle(z: Tensor) -> Tensor:
    real, imag = _parts(z)
    return torch.atan2(imag, real if z.is_complex() else real + 0.0)  # the sum turns -0.0 into 0.0


def _polar(length: Tensor, angle: Tensor) -> Tensor:
    return _joined(length * angle.cos(), length * angle.sin())


FORMULAS.update({_aten.angle.default: _angle, _aten.polar.default: _polar})


@_formula(_aten.exp.default)
def _exponential(z: Tensor) -> Tensor:
    real, imag = _parts(z)
    return _polar(real.exp(), imag)


@_formula(_aten.sin.default)
def _sine(z: Tensor) -> Tensor:
    real, imag = _parts(z)
    return _joined(real.sin() * imag.cosh(), real.cos() * imag.sinh())


@_formula(_aten.cos.default)
def _cosine(z: Tensor) -> Tensor:
    real, imag = _parts(z)
    return _joined(real.cos() * imag.cosh(), -real.sin() * imag.sinh())


@_formula(_aten.pow.Tensor_Scalar)
def _power(z: Tensor, exponent: Any) -> Any:
    if isinstance(exponent, complex):
        return _exponential(z.log() * exponent)
    return z * z if exponent == 2 else _polar(_length(z) ** exponent, _angle(z) * exponent)


@_formula(_aten.sgn.default)
def _direction(z: Tensor) -> Tensor:
    length = _length(z)
    return _joined(*(torch.where(length == 0, 0, part / length) for part in _parts(z)))


@_formula(_aten.eq.Tensor, _aten.eq.Scalar)
def _equal(a: Any, b: Any) -> Tensor:
    return torch.logical_and(*map(torch.eq, _parts(a), _parts(b)))


@_formula(_aten._to_copy.default)
def _convert(z: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Any:
    dtype = dtype or z.dtype
    if dtype.is_complex:
        return torch.complex(*(part.to(dtype.to_real()) for part in _parts(z)))
    return ~_equal(z, 0) if dtype == torch.bool else _parts(z)[0].to(dtype)


@_formula(_aten.full.default)
def _full(shape: Sequence[int], value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.complex(*(torch.full(shape, part, dtype=(dtype or torch.cfloat).to_real()) for part in _parts(value)))


@_formula(_aten.full_like.default, _aten.fill.Scalar)
def _full_like(like: Tensor, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.full(like.shape, value, dtype=dtype or like.dtype)


@_formula(_aten.where.self)
def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _joined(*(torch.where(condition, one, other) for one, other in zip(_parts(a), _parts(b))))


@_formula(_aten.cat.default)
def _concatenate(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _joined(*(torch.cat(parts, dim) for parts in zip(*map(_parts, pieces))))


@_formula(_aten.copy.default)
def _copy(into: Tensor, source: Tensor, _non_blocking: bool = False) -> Any:
    return _convert(source, into.dtype).expand(into.shape).contiguous()


@_formula(_aten.constant_pad_nd.default)
def _pad(z: Tensor, padding: Sequence[int], value: Any = 0) -> Tensor:
    return _joined(*(torch.constant_pad_nd(part, padding, fill) for part, fill in zip(_parts(z), _parts(value))))


@_formula(_aten.split_with_sizes.default)
def _split(z: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return list(map(_joined, *(part.split_with_sizes(sizes, dim) for part in _parts(z))))


_formula(_aten.sub.Tensor, _aten.sub.Scalar)(lambda a, b, alpha=1: _add(a, -b, alpha))
_formula(_aten.ne.Tensor, _aten.ne.Scalar)(lambda a, b: ~_equal(a, b))
_formula(_aten.log.default)(lambda z: _joined(_length(z).log(), _angle(z)))
_formula(_aten.sqrt.default)(lambda z: _power(z, 0.5))
_formula(_aten.scalar_tensor.default)(lambda value, **options: _full([], value, **options))
_formula(_aten.empty.memory_format)(lambda shape, **options: _full(shape, 0, **options))
