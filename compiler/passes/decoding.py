"""Recognizes quantized weights, which stay packed in memory and are decoded by whatever reads them."""

from vkdelegate.compiler.ir.expressions import Field, Load, Purpose, Scalar, Select, Tensor, cast, loads, rewrite, walk
from vkdelegate.compiler.ir.primitives import for_purpose
from vkdelegate.serialization.dtypes import FLOATS
from vkdelegate.serialization.symbolic import product, upper

_MAX_NODES = 16


def codes_of(values: Field) -> Load | None:
    """The load of the narrow integers that a constant matrix of floats is cheaply made from."""
    if values.body.dtype not in FLOATS or sum(1 for _ in walk(values.body)) > _MAX_NODES:
        return None
    largest = max(loads(values.body), key=lambda load: upper(load.tensor.numel), default=None)
    if largest is None or largest.dtype not in ("int8", "uint8") or largest.children or len(largest.indices) < 2:
        return None
    return largest if upper(largest.tensor.numel) <= 2 * upper(product(values.shape)) else None


def with_codes_in_rows(values: Field, codes: Load) -> tuple[Tensor, Field]:
    """The codes in the layout of `values`, and `values` as decoded from those."""
    padded: Scalar = Select(codes.dtype, codes.mask, codes, cast(0, codes.dtype)) if codes.mask else codes
    rows = for_purpose(Purpose.ROWS, Field(values.shape, padded))
    return rows, Field(
        values.shape, rewrite(values.body, on_load=lambda load: rows.field.body if load is codes else load)
    )
