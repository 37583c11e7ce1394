"""Runs two operator suites that others wrote through export, load and run, against eager PyTorch:
PyTorch's OpInfo samples, and ExecuTorch's backend operator tests.

python tests/conformance.py [PATTERN] [--fraction F] [--samples N] [--seed S] [--log FILE]
"""

import argparse
import contextlib
import importlib
import inspect
import json
import logging
import multiprocessing
import os
import pkgutil
import random
import re
import unittest
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch.utils import _pytree as pytree

from support import Function, to_numpy
from vkdelegate.backend.exporter import lower_program
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.runtime import VkDelegateError, load

BATCH = 8
DTYPES = ("float32", "float16", "int64", "bool")
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# Their results are random or uninitialized, so there is nothing to compare.
UNDEFINED = re.compile(
    r"empty|rand|dropout|bernoulli|multinomial|normal(_|$|\.)|uniform|cauchy|exponential|geometric|rrelu|fractional"
)

GPU, CPU, NOT_CORE, INEXPRESSIBLE, FAILED = (
    "on the GPU",
    "partly on the CPU",
    "not Core ATen",
    "not exportable",
    "FAILED",
)


@dataclass
class Case:
    model: torch.nn.Module
    inputs: tuple


@cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}


@cache
def executorch_tests():
    package = importlib.import_module("executorch.backends.test.suite.operators")
    modules = [
        importlib.import_module(f"{package.__name__}.{item.name}") for item in pkgutil.iter_modules(package.__path__)
    ]
    return {name: test for module in modules for name, test in vars(module).items() if name.startswith("test_")}


def groups():
    """The name of each group of cases."""
    names = [
        f"opinfo/{name}/{dtype}"
        for name, op in op_infos().items()
        for dtype in DTYPES
        if getattr(torch, dtype) in op.supported_dtypes("cpu") and not UNDEFINED.search(name)
    ]
    return names + [f"executorch/{name}" for name in executorch_tests()]


def _sample_case(op, sample):
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def call(*tensors):
        given = iter(tensors)
        first, args, kwargs = pytree.tree_unflatten(
            [next(given) if torch.is_tensor(x) else x for x in leaves], structure
        )
        results = pytree.tree_leaves(op.op(first, *args, **kwargs))
        # Which of two equal values these pick is unspecified, and only single-precision samples have no ties.
        return results[:1] if op.name in ("topk", "median", "kthvalue") and first.dtype != torch.float32 else results

    tensors = (leaf.detach() for leaf in leaves if torch.is_tensor(leaf))
    # A runtime receives arrays, not views into a larger storage.
    return Case(Function(call), tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors))


def _is_comparable(name, sample):
    is_training = name.endswith("multi_head_attention_forward") and sample.kwargs["training"]
    has_dropout = is_training or (name.endswith("scaled_dot_product_attention") and sample.kwargs.get("dropout_p"))
    # An unstable sort may order equal values in any way, and only single-precision samples have no ties.
    has_ties = name == "argsort" and sample.input.dtype != torch.float32 and not sample.kwargs.get("stable")
    is_elsewhere = "cuda" in repr((sample.args, sample.kwargs))
    return not (has_dropout or has_ties or is_elsewhere)


def cases_of(group, samples, seed):
    suite, name, *dtype = group.split("/")
    torch.manual_seed(seed)
    if suite == "opinfo":
        op = op_infos()[name]
        found = op.sample_inputs("cpu", getattr(torch, dtype[0]))
        found = [
            s
            for s in found
            if all(x.layout == torch.strided for x in pytree.tree_leaves((s.input, s.args)) if torch.is_tensor(x))
        ]
        cases = [_sample_case(op, sample) for sample in found if _is_comparable(name, sample)]
    else:
        cases, test = [], executorch_tests()[name]
        collector = SimpleNamespace(
            _flow=SimpleNamespace(quantize=False),
            lower_and_run_model=lambda model, inputs, **_: cases.append(Case(model.eval(), inputs)),
        )
        with contextlib.suppress(unittest.SkipTest):
            test(collector, *([torch.float32] if "dtype" in inspect.signature(test).parameters else []))
    return random.Random(f"{seed}{group}").sample(cases, min(samples or len(cases), len(cases)))


class Together(torch.nn.Module):
    """Several cases as one model, since an export costs the same for one operator as for ten."""

    def __init__(self, cases):
        super().__init__()
        self.models = torch.nn.ModuleList(case.model for case in cases)

    def forward(self, inputs):
        return [model(*pytree.tree_map_only(torch.Tensor, torch.clone, own)) for model, own in zip(self.models, inputs)]


def assert_close(result, expected):
    if expected is None:
        assert result.item() is None
        return
    expected = torch.as_tensor(expected, dtype=torch.float64 if isinstance(expected, float) else None)
    assert str(result.dtype) == str(to_numpy(expected).dtype), f"{result.dtype} for {expected.dtype}"
    tolerance = TOLERANCES.get(expected.dtype, 0)
    if tolerance:
        # Sums cancel, so an element's error is relative to the size of the tensor's elements.
        result, expected = result.astype("float64"), expected.double()
        scale = float(expected[expected.isfinite()].abs().median().nan_to_num())
        torch.testing.assert_close(
            torch.tensor(result), expected, rtol=tolerance, atol=tolerance * max(scale, 0.1), equal_nan=True
        )
    else:
        torch.testing.assert_close(torch.tensor(result), expected)


def is_core(op_name):
    namespace, _, name = op_name.partition(".")
    packet, _, overload = name.partition(".")
    return namespace != "aten" or torch.Tag.core in getattr(getattr(torch.ops.aten, packet), overload).tags


def attempt(cases):
    """The verdict on all of `cases` together, and a remark."""
    model, inputs = Together(cases), [case.inputs for case in cases]
    try:
        with torch.no_grad():
            expected = pytree.tree_leaves(model(inputs))
            exported = torch.export.export(model, (inputs,))
        assert not any(
            torch.is_tensor(x) and (x.is_complex() or x.layout != torch.strided)
            for x in pytree.tree_leaves((expected, inputs))
        )
    except Exception as error:
        return INEXPRESSIBLE, repr(error)

    partitioner = VulkanPartitioner(targets=None)
    try:
        data = lower_program(exported, partitioner).buffer
    except Exception as error:
        try:
            to_edge_transform_and_lower(exported, compile_config=EdgeCompileConfig()).to_executorch()
        except Exception:
            return INEXPRESSIBLE, str(error)
        return FAILED, f"export: {error}"
    left = sorted({f"{node.op}: {node.reason}" for node in partitioner.cpu_nodes})
    if not all(is_core(node.op) for node in partitioner.cpu_nodes):
        return NOT_CORE, "; ".join(left)
    try:
        with load(data) as program:
            results = program.run(*(to_numpy(x) if torch.is_tensor(x) else x for x in pytree.tree_leaves(inputs)))
        assert len(results) == len(expected)
        for number, (result, wanted) in enumerate(zip(results, expected)):
            try:
                assert_close(result, wanted)
            except AssertionError:
                if getattr(wanted, "dtype", None) != torch.float16:
                    raise
                # Some of eager's half kernels round every step. Matching the single-precision result is right too.
                widened = pytree.tree_map_only(
                    torch.Tensor, lambda x: x.float() if x.dtype == torch.half else x, inputs
                )
                assert_close(result, pytree.tree_leaves(model(widened))[number].half())
    except Exception as error:
        # ExecuTorch's wheel lacks some CPU kernels, and says so.
        if not (left and isinstance(error, VkDelegateError) and "ExecuTorch" in str(error)):
            return FAILED, f"{type(error).__name__}: {error}"
    return CPU if left else GPU, "; ".join(left)


def run_group(group, samples=0, seed=0):
    """A verdict and a remark for each case of the group."""
    cases, verdicts = cases_of(group, samples, seed), []
    for start in range(0, len(cases), BATCH):
        batch = cases[start : start + BATCH]
        verdict = attempt(batch)
        verdicts += (
            [verdict] * len(batch) if verdict[0] == GPU or len(batch) == 1 else [attempt([case]) for case in batch]
        )
    return verdicts


def quieten():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression, such as 'opinfo/sort/'")
    parser.add_argument("--fraction", type=float, default=1, help="the share of the groups to run")
    parser.add_argument("--samples", type=int, default=0, help="the most cases to take from a group")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="add each verdict to this file, and skip the groups that it has")
    options = parser.parse_args()
    quieten()
    names = [name for name in groups() if re.search(options.pattern, name)]
    names = random.Random(options.seed).sample(names, round(len(names) * options.fraction))
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    results = {name: verdicts for name, verdicts in map(json.loads, lines) if name in names}
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn"), quieten) as pool:
        jobs = {pool.submit(run_group, n, options.samples, options.seed): n for n in names if n not in results}
        for job in as_completed(jobs):
            verdicts = results[jobs[job]] = [(FAILED, repr(job.exception()))] if job.exception() else job.result()
            for (verdict, remark), count in Counter(verdicts).items():
                print(f"{verdict:18} {count:3} {jobs[job]} {' '.join(remark.split())[:400]}", flush=True)
            if options.log and not job.exception():
                with options.log.open("a") as log:
                    print(json.dumps([jobs[job], verdicts]), file=log)
    counts = Counter(verdict for verdicts in results.values() for verdict, _ in verdicts)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    share = counts[GPU] / max(counts[GPU] + counts[CPU] + counts[FAILED], 1)
    print(f"{share:.1%} of the cases in Core ATen are right and wholly on the GPU")
    raise SystemExit(bool(counts[FAILED]))


if __name__ == "__main__":
    main()
