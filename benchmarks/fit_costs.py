"""Fits the cost model's prices to the tables of `kernel_times.py`, and reports how well they then choose.

python benchmarks/fit_costs.py
"""

import argparse
import csv
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from kernel_times import DATA, Problem
from scipy.optimize import nnls

from vkdelegate.compiler.kernels import cost_model
from vkdelegate.compiler.kernels.cost_model import AttentionProblem, MatmulProblem, Terms, price_list
from vkdelegate.compiler.kernels.families import FAMILIES
from vkdelegate.serialization.target import FEATURES, Target
from vkdelegate.shaders.variants import Variant, supported_variants

PRICES = Path(cost_model.__file__).with_name("prices.json")
# The device of the tables, an NVIDIA H200, as far as the terms ask.
TIMED = Target(
    tuple(FEATURES), 1024, 48 << 10, subgroup_size=32, matrix_shape=(16, 16, 16), family="nvidia", compute_units=132
)
STAND_INS = {"matmul_integer": "matmul_shared"}  # not timed; it has that one's frame, with as many bytes for each step
EMPHASIS = 4  # a variant's weight falls with this power of its time over the best, since losers matter less

Prices = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Row:
    workload: str
    problem: Problem
    times: dict[Variant, float]


def rows_in(folder: Path) -> Iterator[Row]:
    templates = FAMILIES.keys() & cost_model.prices().keys()
    variants = {str(variant): variant for name in templates for variant in supported_variants(name, TIMED)}
    for path in sorted(folder.glob("*.csv")):
        workload, kind, _ = path.name.split(".")
        problem_type = MatmulProblem if kind == "matmul" else AttentionProblem
        for cells in csv.DictReader(path.read_text().splitlines()):
            problem = problem_type(*(json.loads(cells[field.name].lower()) for field in fields(problem_type)))
            times = {variants[name]: float(cell) for name, cell in cells.items() if cell and name in variants}
            if times:
                yield Row(workload, problem, times)


def terms_of(row: Row, variant: Variant) -> Terms:
    return FAMILIES[variant.template].terms(row.problem, variant, TIMED)


def fit(rows: list[Row]) -> Prices:
    """The prices, none negative, with the least squared relative error."""
    equations: dict[str, list[tuple[Terms, float, float]]] = defaultdict(list)
    for row in rows:
        for variant, time in row.times.items():
            weight = (min(row.times.values()) / time) ** EMPHASIS / time
            equations[price_list(variant.template, row.problem)].append((terms_of(row, variant), time, weight))
    prices = {}
    for list_name, own in sorted(equations.items()):
        amounts = np.array([[amount * weight for amount in terms.values()] for terms, _, weight in own])
        scales = np.linalg.norm(amounts, axis=0) + 1e-30
        solution, _ = nnls(amounts / scales, np.array([time * weight for _, time, weight in own]))
        prices[list_name] = {name: float(f"{price:.3g}") for name, price in zip(own[0][0], solution / scales)}
    return prices | {template: prices[other] for template, other in STAND_INS.items()}


def loss(row: Row, prices: Prices) -> float:
    """The time of the variant that the prices choose, over that of the best."""

    def cost(variant: Variant) -> float:
        own = prices[price_list(variant.template, row.problem)]
        return sum(amount * own[name] for name, amount in terms_of(row, variant).items())

    return row.times[min(row.times, key=cost)] / min(row.times.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, default=DATA)
    rows = list(rows_in(parser.parse_args().tables))
    prices = fit(rows)
    if missing := cost_model.prices().keys() - prices.keys():
        raise SystemExit(f"The tables have no timings of {', '.join(sorted(missing))}, so the prices stay as they are")
    PRICES.write_text(json.dumps(prices, indent=1) + "\n")

    losses = defaultdict(list)
    for row in rows:
        losses[row.workload, type(row.problem).__name__].append(loss(row, prices))
    print("The chosen variant's time over the best one's: geometric mean, and worst")
    for (workload, kind), own in losses.items():
        print(f"{workload:20} {kind:18} {statistics.geometric_mean(own):.3f} {max(own):.2f}")


if __name__ == "__main__":
    main()
