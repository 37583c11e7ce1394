"""Adds nodes to an exported program."""

import operator
from typing import Any

from torch import fx


class Inserter:
    """Adds nodes before `user`, as part of its module, each with an example of its result."""

    def __init__(self, user: fx.Node) -> None:
        self.user, self.result = user, user.meta["val"]

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.user.graph.inserting_before(self.user), self.result.fake_mode:
            node = self.user.graph.call_function(op, args, kwargs)
            node.meta = {**self.user.meta, "val": op(*fx.node.map_arg(args, lambda n: n.meta["val"]), **kwargs)}
        return node

    def item(self, results: fx.Node, number: int) -> fx.Node:
        return self.call(operator.getitem, results, number)
