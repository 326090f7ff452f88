"""Fits a cost to the number of nodes, as a + b·log2(nodes) + c·nodes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

TERMS: dict[str, Callable[[int], float]] = {
    "": lambda nodes: 1,
    "·log2(nodes)": math.log2,
    "·nodes": float,
}


@dataclass(frozen=True)
class Model:
    # By the name of the term.
    factors: Mapping[str, float]

    def at(self, nodes: int) -> float:
        return sum(factor * TERMS[term](nodes) for term, factor in self.factors.items())

    def errors(self, points: Mapping[int, float]) -> list[float]:
        return [self.at(nodes) - value for nodes, value in points.items()]

    def __str__(self) -> str:
        return " + ".join(f"{factor:.3g}{term}" for term, factor in self.factors.items()) or "0"


def dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(a * b for a, b in zip(left, right, strict=True))


def least_squares(terms: Sequence[str], points: Mapping[int, float]) -> Model:
    """Solves the normal equations by Gauss-Jordan elimination."""
    columns = [[TERMS[term](nodes) for nodes in points] for term in terms]
    rows = [[dot(own, other) for other in [*columns, list(points.values())]] for own in columns]
    for pivot in range(len(rows)):
        scaled = [value / rows[pivot][pivot] for value in rows[pivot]]
        rows = [[a - row[pivot] * b for a, b in zip(row, scaled, strict=True)] for row in rows]
        rows[pivot] = scaled
    return Model({term: row[-1] for term, row in zip(terms, rows, strict=True)})


def fit(points: Mapping[int, float]) -> Model:
    """The best fit that never falls as nodes are added, to three or more points."""
    choices = (itertools.combinations(TERMS, size) for size in range(len(TERMS) + 1))
    models = [least_squares(terms, points) for terms in itertools.chain(*choices)]
    scale = dot(list(points.values()), list(points.values())) or 1

    def misfit(model: Model) -> float:
        # Rounded, so that of two exact fits the one with fewer terms wins.
        return round(dot(model.errors(points), model.errors(points)) / scale, 12)

    def never_falls(model: Model) -> bool:
        return all(factor >= 0 for term, factor in model.factors.items() if term)

    return min(filter(never_falls, models), key=misfit)
