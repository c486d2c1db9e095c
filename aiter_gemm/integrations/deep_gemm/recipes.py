"""DeepGEMM's ways of saying which elements share a scale."""

import operator
from typing import Any

Block = tuple[int, int]  # rows, and elements of K


def sizes_of(name: str, recipe: Any, lengths: tuple[int, ...]) -> tuple[int, ...]:
    is_sequence = isinstance(recipe, (tuple, list)) and len(recipe) in lengths
    if not (is_sequence and all(type(size) is int and size > 0 for size in recipe)):
        raise ValueError(f"{name} is {recipe!r}; expected {' or '.join(map(str, lengths))} positive integers")
    return tuple([operator.index(size) for size in recipe])  # torch.compile then takes them as constants.


def blocks_for(recipe: Any, recipe_a: Any, recipe_b: Any, *, is_b_packed: bool) -> tuple[Block, Block]:
    if recipe_a is None and recipe_b is None:
        default = (1, 1 if is_b_packed else 128, 128)
        a_rows, b_rows, depth = default if recipe is None else sizes_of("recipe", recipe, (3,))
        return (a_rows, depth), (b_rows, depth)
    if recipe is not None:
        raise ValueError("recipe is given together with recipe_a or recipe_b; expected one form or the other")
    return sizes_of("recipe_a", recipe_a, (2,)), sizes_of("recipe_b", recipe_b, (2,))  # type: ignore[return-value]


def recipe_text(of_a: Block, of_b: Block) -> str:
    return f"{of_a[0]}x{of_a[1]}/{of_b[0]}x{of_b[1]}"
