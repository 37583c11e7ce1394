"""Runs a flattened program in PyTorch."""

from itertools import takewhile
from typing import Any

import torch
from torch import fx

from vkdelegate.backend.control_flow.flattening import construct_around
from vkdelegate.backend.control_flow.operators import BEGIN_LOOP, CHOOSE, END_LOOP


class LoopInterpreter(fx.Interpreter):
    """It tries both sides of a branch. A node of a body that fails, or is reached before its loop ends, gives None."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._failure: Exception | None = None

    def run_node(self, node: fx.Node) -> Any:
        if node.target is BEGIN_LOOP:
            return None
        if self._failure and not construct_around(node) and any(self._has_failed(x) for x in node.all_input_nodes):
            raise self._failure
        try:
            if node.target is CHOOSE:
                _, condition, if_true, if_false = self.fetch_args_kwargs_from_env(node)[0]
                return if_true if condition else if_false
            return self._run_loop(node) if node.target is END_LOOP else super().run_node(node)
        except Exception as error:
            if not construct_around(node):
                raise
            if not any(map(self._has_failed, node.all_input_nodes)):
                self._failure = error
            return None

    def _has_failed(self, node: fx.Node) -> bool:
        return self.env[node] is None and node.meta.get("val") is not None

    def _run_loop(self, end: fx.Node) -> list[Any]:
        begin = next(x for x in end.graph.find_nodes(op="call_function", target=BEGIN_LOOP) if x.args[0] == end.args[0])
        nodes = list(takewhile(lambda node: node is not end, end.graph.nodes))
        arguments: Any = self.fetch_args_kwargs_from_env(begin)[0]
        _, steps, carried, scanned, _ = arguments
        rows: list[list[torch.Tensor]] = []
        goes_on = None
        while len(rows) < steps if goes_on is None else goes_on:
            self.env[begin] = [*carried, *(x[len(rows)] for x in scanned)]
            for node in nodes[nodes.index(begin) + 1 :]:
                self.env[node] = self.run_node(node)
            arguments = self.fetch_args_kwargs_from_env(end)[0]
            carried, row, goes_on = arguments[3:]
            rows.append(row)
        return [*carried, *map(torch.stack, zip(*rows))]
