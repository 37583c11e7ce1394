"""The scalar operations, and their GLSL for each compute type. `math.glsl` and its neighbours have the helpers."""

from vkdelegate.shaders.dtypes import GLSL_TYPES

_REALS = ("float", "double")
_WORDS = ("int", "uint")
_LONGS = ("ivec2", "uvec2")
_INTEGERS = _WORDS + _LONGS
_NATIVE = _REALS + _WORDS
_ALL = (*_REALS, *_INTEGERS, "bool")
_FLOAT = ("float",)
_BOOL = ("bool",)

# GLSL's own versions of these lose precision or mishandle special values.
_TRIGONOMETRY = ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
_REWRITTEN = ("log1p", "expm1", "erf", "erfc", *_TRIGONOMETRY)
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "roundEven"}

_SPELLINGS: dict[str, dict[tuple[str, ...], str]] = {
    "add": {_NATIVE: "{0} + {1}", _LONGS: "long_add({0}, {1})", _BOOL: "{0} || {1}"},
    "sub": {_NATIVE: "{0} - {1}", _LONGS: "long_sub({0}, {1})"},
    "mul": {_NATIVE: "{0} * {1}", _LONGS: "long_mul({0}, {1})", _BOOL: "{0} && {1}"},
    "div": {_REALS: "{0} / {1}", _WORDS: "{1} == 0 ? {1} : {0} / {1}", _LONGS: "long_div({0}, {1})"},
    "exact_div": {_FLOAT: "exact_div({0}, {1})", ("double",): "{0} / {1}"},
    "fmod": {
        _REALS: "exact_fmod({0}, {1})",
        _WORDS: "{1} == 0 ? {1} : {0} - {0} / {1} * {1}",
        _LONGS: "long_mod({0}, {1})",
    },
    "pow": {_FLOAT: "exact_pow({0}, {1})", _WORDS: "integer_pow({0}, {1})", _LONGS: "long_pow({0}, {1})"},
    "neg": {_NATIVE: "-{0}", _LONGS: "long_neg({0})"},
    "abs": {(*_REALS, "int"): "abs({0})", ("ivec2",): "long_abs({0})", ("uint", "uvec2", "bool"): "{0}"},
    "max": {
        _REALS: "isnan({0}) ? {0} : isnan({1}) ? {1} : max({0}, {1})",
        _INTEGERS: "is_less({0}, {1}) ? {1} : {0}",
        _BOOL: "{0} || {1}",
    },
    "min": {
        _REALS: "isnan({0}) ? {0} : isnan({1}) ? {1} : min({0}, {1})",
        _INTEGERS: "is_less({1}, {0}) ? {1} : {0}",
        _BOOL: "{0} && {1}",
    },
    "eq": {_ALL: "{0} == {1}"},
    "lt": {_REALS: "{0} < {1}", _INTEGERS: "is_less({0}, {1})", _BOOL: "!{0} && {1}"},
    "le": {_REALS: "{0} <= {1}", _INTEGERS: "!is_less({1}, {0})", _BOOL: "!{0} || {1}"},
    "and": {_INTEGERS: "{0} & {1}", _BOOL: "{0} && {1}"},
    "or": {_INTEGERS: "{0} | {1}", _BOOL: "{0} || {1}"},
    "xor": {_INTEGERS: "{0} ^ {1}", _BOOL: "{0} != {1}"},
    "not": {_INTEGERS: "~{0}", _BOOL: "!{0}"},
    "shift_left": {_WORDS: "{0} << {1}", _LONGS: "long_shift_left({0}, int({1}.x & 63))"},
    "shift_right": {_WORDS: "{0} >> {1}", _LONGS: "long_shift_right({0}, int({1}.x & 63))"},
    "where": {_ALL: "{0} ? {1} : {2}"},
    "isnan": {_REALS: "isnan({0})", _INTEGERS + _BOOL: "false"},
    "isinf": {_REALS: "isinf({0})", _INTEGERS + _BOOL: "false"},
    "signbit": {_FLOAT: "sign_bit({0})", ("double",): "unpackDouble2x32({0}).y >= 0x80000000u"},
    **{
        name: {_FLOAT: f"{builtin}({{0}})", ("double",): f"exact_{name}({{0}})", _INTEGERS + _BOOL: "{0}"}
        for name, builtin in _ROUNDINGS.items()
    },
    "sqrt": {_REALS: "sqrt({0})"},
    "rsqrt": {_FLOAT: "inversesqrt({0})", ("double",): "1.0 / sqrt({0})"},
    "exp": {_REALS: "exact_exp({0})"},
    "log": {_REALS: "exact_log({0})"},
    "logaddexp": {_FLOAT: "max({0}, {1}) + exact_log1p(exact_exp({0} == {1} ? 0.0 : -abs({0} - {1})))"},
    "sigmoid": {_FLOAT: "sigmoid({0})"},
    "atan2": {_FLOAT: "exact_atan2({0}, {1})"},
    **{name: {_FLOAT: f"exact_{name}({{0}})"} for name in _REWRITTEN},
}
_BY_TYPE = {(name, kind): text for name, forms in _SPELLINGS.items() for kinds, text in forms.items() for kind in kinds}

OPERATIONS = tuple(_SPELLINGS)
PREDICATES = frozenset({"eq", "lt", "le", "isnan", "isinf", "signbit"})


def spelling(name: str, dtype: str) -> str | None:
    """A format string for `name` on operands of `dtype`, or None if GLSL has no way to compute it."""
    return _BY_TYPE.get((name, GLSL_TYPES[dtype].compute))


def cast_spelling(source: str, target: str) -> str:
    old, new = GLSL_TYPES[source], GLSL_TYPES[target]
    if old.compute == new.compute:
        return new.narrow
    if new.compute in _LONGS and old.compute not in _LONGS:
        return f"{new.compute}(to_long({{0}}))"
    if old.compute in _LONGS and new.compute == "bool":
        return f"{{0}} != {old.compute}(0)"
    if old.compute in _LONGS and new.compute in _REALS:
        return new.narrow.format(f"long_to_{new.compute}({{0}})")
    if old.compute in _REALS and new.compute == "uint":
        # Converting a negative float to uint is undefined, where PyTorch wraps.
        return new.narrow.format("({0} < 0.0 ? uint(int({0})) : uint({0}))")
    return new.narrow.format(f"{new.compute}({{0}})")
