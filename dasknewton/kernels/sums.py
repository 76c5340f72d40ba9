"""Sums in one fixed pairwise order, so that rounding does not depend on how the terms are assigned to tasks."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dasknewton.kernels.buffers import allocate_like


def add_trees(left: Any, right: Any) -> Any:
    """Return `left + right` for arrays, numbers, and nested lists or tuples of them."""
    if isinstance(left, list | tuple):
        return [add_trees(*pair) for pair in zip(left, right, strict=True)]
    return np.add(left, right, out=allocate_like(left)) if isinstance(left, np.ndarray) else left + right


def reduce_pairwise(terms: Iterable[Any], combine: Callable[[Any, Any], Any] = add_trees) -> Any:
    """Combine `terms` as a binary tree, holding a logarithmic number of them at a time.

    Any aligned run of 2^k terms is a whole subtree, so reducing such runs first gives a bitwise equal result.
    """
    stack: list[Any] = []
    for count, term in enumerate(terms, 1):
        while count % 2 == 0:
            term, count = combine(stack.pop(), term), count // 2
        stack.append(term)
    total = stack.pop()
    while stack:
        total = combine(stack.pop(), total)
    return total


def sum_terms(*terms: Any) -> Any:
    return reduce_pairwise(terms)
