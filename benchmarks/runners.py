"""The runtimes that the benchmark compares. Each gives a function from a host input to a host result."""

import copy
import importlib.util
import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config
from measuring import Run

from vkdelegate.backend import export
from vkdelegate.runtime import load
from vkdelegate.runtime.vulkan.device import open_device
from vkdelegate.serialization.profiles import target_as_json

_WARM_UP_STEPS = 3


def has_ncnn() -> bool:
    return all(importlib.util.find_spec(name) for name in ("ncnn", "pnnx"))


def export_ours(model: torch.nn.Module, example: torch.Tensor, precision: str, path: Path) -> None:
    export(model, (example,), path, precision=precision, targets=None)


def export_with_executorch_vulkan(model: torch.nn.Module, example: torch.Tensor, precision: str, path: Path) -> None:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.exir import to_edge_transform_and_lower

    partitioner = VulkanPartitioner({"force_fp16": precision == "fp16"})
    lowered = to_edge_transform_and_lower(torch.export.export(model, (example,)), partitioner=[partitioner])
    path.write_bytes(lowered.to_executorch().buffer)


def convert_for_ncnn(model: torch.nn.Module, example: torch.Tensor, stem: Path) -> None:
    import pnnx

    with torch.no_grad():
        torch.jit.trace(model, example, check_trace=False).save(f"{stem}.pt")
    shape = f"inputshape=[{','.join(map(str, example.shape))}]{'f32' if example.is_floating_point() else 'i64'}"
    converter = Path(pnnx.__file__).with_name("pnnx")
    subprocess.run([converter, f"{stem.name}.pt", shape, "fp16=0"], cwd=stem.parent, capture_output=True, check=False)


def target_without_matrix_units(folder: Path) -> Path:
    target, path = open_device().adapter.target.without("cooperative_matrix"), folder / f"target.{os.getpid()}.json"
    path.write_text(json.dumps({"target": target_as_json(target)}))
    return path


@contextmanager
def ours(path: Path, example: torch.Tensor, profile: Path | None = None) -> Iterator[Run]:
    array = example.numpy()
    with load(path, profile=profile) as program:
        yield lambda: program.run(array)[0]


class CudaGraph:
    """`step` is captured once. It is kept, since the graph reads its weights but does not hold them."""

    def __init__(self, step: Callable[[torch.Tensor], torch.Tensor], example: torch.Tensor) -> None:
        self.step, self.example, self.on_device = step, example, example.cuda()
        self.graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.no_grad():
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(_WARM_UP_STEPS):
                    step(self.on_device)
            torch.cuda.synchronize()
            with torch.cuda.graph(self.graph):
                self.result = step(self.on_device)

    def __call__(self) -> np.ndarray:
        self.on_device.copy_(self.example)
        self.graph.replay()
        return self.result.cpu().numpy()


def cuda_graph(model: torch.nn.Module, example: torch.Tensor, precision: str, compiles: bool) -> Run:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch._inductor.config.freezing = True  # lets the compiler fold batch norms and join weights, as vkdelegate does
    torch._inductor.config.compile_threads = 1  # the cases compile side by side
    model, is_half = copy.deepcopy(model).cuda(), precision == "fp16"
    if is_half:
        model = model.half().to(memory_format=torch.channels_last)
    forward = torch.compile(model) if compiles else model

    def step(x: torch.Tensor) -> torch.Tensor:
        x = x.half() if is_half and x.is_floating_point() else x
        return forward(x.contiguous(memory_format=torch.channels_last) if is_half and x.dim() == 4 else x).float()

    return CudaGraph(step, example)
