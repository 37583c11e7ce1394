"""The runtimes that the benchmark compares. Each gives a function from a host input to a host result."""

import copy
import importlib.util
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config
from measuring import Run
from models import build

from vkdelegate.backend import export
from vkdelegate.runtime import load
from vkdelegate.runtime.vulkan.device import open_device
from vkdelegate.serialization.profiles import target_as_json


def has_ncnn() -> bool:
    return all(importlib.util.find_spec(name) for name in ("ncnn", "pnnx"))


def prepare(case: str, kind: str, folder: Path) -> None:
    """The slow steps, which may run side by side: writing a case's files, and filling the shader cache."""
    torch.set_num_threads(2)
    if kind == "ncnn":
        _convert_for_ncnn(case, folder)
        return
    (model, example), path = build(case), folder / f"{case}.{kind}.pte"
    if kind.startswith("imported"):
        _export_with_executorch_vulkan(model, example, kind.endswith("fp16"), path)
    else:
        export(model, (example,), path, precision=kind, targets=None)
    load(path).close()


def _export_with_executorch_vulkan(model: torch.nn.Module, example: torch.Tensor, is_half: bool, path: Path) -> None:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.exir import to_edge_transform_and_lower

    partitioner = VulkanPartitioner({"force_fp16": is_half})
    lowered = to_edge_transform_and_lower(torch.export.export(model, (example,)), partitioner=[partitioner])
    path.write_bytes(lowered.to_executorch().buffer)


def _convert_for_ncnn(case: str, folder: Path) -> None:
    import pnnx

    model, example = build(case)
    with torch.no_grad():
        torch.jit.trace(model, example, check_trace=False).save(str(folder / f"{case}.pt"))
    shape = f"inputshape=[{','.join(map(str, example.shape))}]{'f32' if example.is_floating_point() else 'i64'}"
    converter = Path(pnnx.__file__).with_name("pnnx")
    subprocess.run([converter, f"{case}.pt", shape, "fp16=0"], cwd=folder, capture_output=True, check=False)


def target_without_matrix_units(folder: Path) -> Path:
    target, path = open_device().adapter.target.without("cooperative_matrix"), folder / "target.json"
    path.write_text(json.dumps({"target": target_as_json(target)}))
    return path


@contextmanager
def ours(path: Path, example: torch.Tensor, profile: Path | None = None) -> Iterator[Run]:
    array = example.numpy()
    with load(path, profile=profile) as program:
        yield lambda: program.run(array)[0]


@contextmanager
def cuda_graph(model: torch.nn.Module, example: torch.Tensor, precision: str, compiles: bool) -> Iterator[Run]:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch._inductor.config.freezing = True  # lets the compiler fold batch norms and join weights, as vkdelegate does
    model, on_device = copy.deepcopy(model).cuda(), example.cuda()
    if precision == "fp16":
        model = model.half().to(memory_format=torch.channels_last)
    forward = torch.compile(model) if compiles else model

    def step() -> torch.Tensor:
        x = on_device.half() if precision == "fp16" and on_device.is_floating_point() else on_device
        is_image = precision == "fp16" and x.dim() == 4
        return forward(x.contiguous(memory_format=torch.channels_last) if is_image else x).float()

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            result = step()

    def run() -> np.ndarray:
        on_device.copy_(example)
        graph.replay()
        return result.cpu().numpy()

    yield run
    torch.compiler.reset()
