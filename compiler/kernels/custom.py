"""A user's own shader, between generated hooks."""

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.positions import unflatten
from vkdelegate.compiler.ir.primitives import Custom
from vkdelegate.compiler.kernels.family import Costs, Job, Launch, by_rank
from vkdelegate.serialization.symbolic import Dim, Shape, product, upper
from vkdelegate.shaders.dtypes import literal
from vkdelegate.shaders.variants import Variant

TEMPLATES: tuple[str, ...] = ("custom",)

_WORK_PER_ELEMENT = 64  # a guess: only the shader's author knows


def candidates(job: Job) -> Costs:
    legal = [
        Variant("custom", (("number", number),), frozenset(variant.features))
        for number, variant in enumerate(job.primitive(Custom).variants)
        if set(variant.features) <= set(job.target.features) and variant.threads <= job.target.max_invocations
    ]
    return by_rank(legal, legal.index)


def _sizes(name: str, shape: Shape) -> dict[str, Dim | str]:
    return {f"{name}_numel": product(shape), **{f"{name}_size{axis}": size for axis, size in enumerate(shape)}}


def registers(job: Job, variant: Variant) -> int:
    return 0  # only the shader's author knows


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.primitive(Custom)
    chosen, compute_type = root.variants[variant["number"]], hooks.bindings.compute_type
    constants: dict[str, Dim | str] = {}
    inputs = []
    for name, values in root.arguments:
        hooks.load_flat(f"fetch_{name}", values)
        constants |= _sizes(name, values.shape)
        inputs.append((name, compute_type(values.body.dtype)))
    for name, number in root.numbers:
        dtype = "bool" if isinstance(number, bool) else "float32" if isinstance(number, float) else "int32"
        constants[f"arg_{name}"] = literal(number, dtype) if isinstance(number, int | float) else number
    names = ["out"] if len(root.results) == 1 else [f"out{number}" for number in range(len(root.results))]
    for name, (shape, _) in zip(names, root.results):
        constants |= _sizes(name, shape)
    hooks.store(1, (root.numel,), lambda at: unflatten(at, root.shape))
    outputs = [(name, compute_type(dtype)) for name, (_, dtype) in zip(names, root.results)]
    options = {"source": chosen.source, "inputs": inputs, "outputs": outputs, "stored": names[root.number]}
    elements = sum(upper(product(item.shape)) for _, item in root.arguments) + upper(root.numel)
    return Launch(chosen.groups, chosen.threads, elements * _WORK_PER_ELEMENT, constants, options)
