"""Adds nodes to an exported program."""

import operator
from itertools import chain
from typing import Any

from torch import fx
from torch._subclasses import FakeTensor


class Inserter:
    """Adds nodes before `user`, as part of its module, each with an example of its result."""

    def __init__(self, user: fx.Node) -> None:
        self.user = user
        self.result: Any = user.meta.get("val")
        examples = (node.meta.get("val") for node in chain((user, *user.all_input_nodes), user.graph.nodes))
        self._mode = next(x.fake_mode for x in examples if isinstance(x, FakeTensor))

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.user.graph.inserting_before(self.user), self._mode:
            node = self.user.graph.call_function(op, args, kwargs)
            node.meta = {**self.user.meta, "val": op(*fx.node.map_arg(args, lambda n: n.meta["val"]), **kwargs)}
        if op is not self.user.target:
            node.meta.pop("unbacked_bindings", None)  # the sizes from data that the user's own result defines
        return node

    def item(self, results: fx.Node, number: int) -> fx.Node:
        return self.call(operator.getitem, results, number)
