"""Inputs for grouped products: how large each group is, and the layout that says so."""

import itertools
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.call import FLAT_MULTIPLE
from ..core.elements import AS_INTEGERS, FP8, HALVES, TORCH_TYPES, cdiv
from ..core.operands import Groups, Operands
from ..core.problem import BY_ENDS, BY_IDS, K_GROUPED, MASKED, Problem
from ..formats import format_of
from ..formats.maker import Maker, pairs_of
from ..tables.rows import Shape
from .accuracy import poisoned

ALIGNMENT = 128
_USUAL_CAPACITY, _ROWS_IN_ALL = 4096, 2**17  # of a group's buffer, and of all groups' together
_MAX_GROUPS = 2**16


def unsupported(problem: Problem) -> str | None:
    """What is wrong with it as a grouped product."""
    is_plain = problem.is_packed or (
        problem.dtype in HALVES and (problem.wdtype, problem.scale) == (problem.dtype, "none")
    )
    if not (is_plain or problem.blocks) or problem.bias or problem.preshuffled or problem.outdtype in FP8:
        return "grouped products are in 16 bits or have block scales, with no bias, shuffled weights or fp8 result"
    if problem.batch > _MAX_GROUPS:
        return f"there are more than {_MAX_GROUPS} groups"
    if problem.op != K_GROUPED:
        is_cut = (problem.dtype, problem.a_major) == ("fp4", "mn")
        return "groups of M have no accumulation, and no MN-major A in fp4" if problem.accumulate or is_cut else None
    blocks = problem.blocks
    if problem.a_major != problem.b_major or "fp4" in (problem.dtype, problem.wdtype):
        return "groups of K have no fp4, and both operands mn for tn or k for nt"
    if blocks and blocks != (1, blocks.a_depth) * 2:
        return "groups of K have a recipe such as 1x128/1x128"
    if problem.is_flat and cdiv(sum(group_sizes(problem)), problem.batch) != problem.k:
        return f"groups of K in nt are multiples of {FLAT_MULTIPLE} long, and none such have this mean"
    return None


def group_sizes(problem: Problem, seed: int = 0) -> list[int]:
    """In proportions drawn from 0.7 to 1.3, with the problem's mean. With ids that mean includes the padding."""
    draw, along_k = random.Random(seed), problem.op == K_GROUPED
    unit = FLAT_MULTIPLE if along_k else ALIGNMENT if problem.op == BY_IDS else 1
    units, rest = divmod(problem.batch * (problem.k if along_k else problem.m), unit)
    shares = list(itertools.accumulate((draw.uniform(0.7, 1.3) for _ in range(problem.batch)), initial=0.0))
    sizes = [unit * (b - a) for a, b in itertools.pairwise(round(units * share / shares[-1]) for share in shares)]
    if problem.op == BY_IDS:
        sizes = [size and size - draw.randrange(unit) for size in sizes[:-1]] + sizes[-1:]
    sizes[-1] += 0 if problem.is_flat else rest
    return sizes


def capacity(problem: Problem) -> int:
    """The rows that a server would keep for each group, where the host does not know how many are used."""
    return max(2 * problem.m, min(_USUAL_CAPACITY, _ROWS_IN_ALL // problem.batch))


def buffer_bytes(problem: Problem) -> int:
    return problem.batch * capacity(problem) * 8 * (problem.n + problem.k) if problem.op in (MASKED, BY_ENDS) else 0


def make_operands(
    shape: Shape, place: torch.device, seed: int = 0, sizes: Sequence[int] | None = None, alignment: int = ALIGNMENT,
    rows: int | None = None,
) -> Operands:  # fmt: skip
    """Whatever no group owns is NaN, and so is the result. `rows` is the buffer's, if not the usual number."""
    problem, make = shape.problem, Maker(shape.problem, place, seed)
    sizes = group_sizes(problem, seed) if sizes is None else sizes
    if problem.op == K_GROUPED:
        return _by_depth(shape, make, sizes)
    count, (m, n, k) = problem.batch, problem[:3]
    if problem.is_packed and (stored := format_of(problem)):  # Only `grouped_mm` takes these.
        x = make.values(problem.dtype, sum(sizes) if rows is None else rows, k)
        offs = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=place)
        return stored.make(make, Operands(x, x, None, x.dtype, layout=offs, groups=Groups(BY_ENDS, alignment=1)))
    starts = list(itertools.accumulate((cdiv(size, alignment) * alignment for size in sizes), initial=0))
    ends = [start + size for start, size in zip(starts, sizes, strict=False)]
    usual = {MASKED: capacity(problem), BY_ENDS: max(starts[-1], count * min(capacity(problem), _USUAL_CAPACITY))}
    rows = usual.get(problem.op, ends[-1]) if rows is None else rows
    leading = (count, rows) if problem.op == MASKED else (rows,)
    ids = torch.full(leading, -1, dtype=torch.int32, device=place)
    for g, size in enumerate(sizes):
        (ids[g, :size] if problem.op == MASKED else ids[starts[g] : ends[g]]).fill_(g)
    x = _with_nan(make.matrix(problem.dtype, (*leading, k), problem.a_major, shape.lda * (problem.a_major == "k")), ids)
    scale_a = scale_b = None
    if blocks := problem.blocks:
        scale_a = make.block_scales((*leading, k), *blocks[:2], problem.s_major)
        scale_a = _with_nan(scale_a, ids) if blocks.a_rows == 1 else scale_a
        scale_b = make.block_scales((count, n, k), *blocks[2:], problem.s_major if blocks.b_rows == 1 else "k")
    layout, groups = ids, Groups(BY_IDS)
    if problem.op != BY_IDS:
        layout = torch.tensor(sizes if problem.op == MASKED else ends, dtype=torch.int32, device=place)
        groups = Groups(problem.op, m, alignment * (problem.op == BY_ENDS))
    otype, (x_pairs, w_pairs) = TORCH_TYPES[problem.outdtype], pairs_of(problem)
    return Operands(
        x, make.matrix(problem.wdtype, (count, n, k), problem.b_major, shape.ldb), None, otype, scale_a, scale_b,
        out=poisoned((*leading, n), otype, place), recipe=problem.scale.removesuffix("/ue8m0") if blocks else "",
        x_pairs=x_pairs, w_pairs=w_pairs, layout=layout, groups=groups,
    )  # fmt: skip


def _with_nan(tensor: Tensor, ids: Tensor) -> Tensor:
    """Bits that are all set are NaN in each format that has one, but for fnuz."""
    as_integers = AS_INTEGERS[tensor.element_size()]
    tensor.view(as_integers).masked_fill_(ids[..., None] < 0, -128 if tensor.dtype == torch.float8_e4m3fnuz else -1)
    return tensor


def _by_depth(shape: Shape, make: Maker, sizes: Sequence[int]) -> Operands:
    problem, total = shape.problem, sum(sizes)
    count, (m, n, k) = problem.batch, problem[:3]
    x, w = (
        make.values(problem.dtype, rows * total)
        if problem.is_flat
        else make.matrix(problem.dtype, (rows, total), "mn", ld)
        for rows, ld in ((m, shape.lda), (n, shape.ldb))
    )
    scale_a = scale_b = None
    if blocks := problem.blocks:
        span = blocks.a_depth * (4 if problem.scale.endswith("ue8m0") else 1)
        padded = span * sum(cdiv(size, span) for size in sizes)
        scale_a, scale_b = (make.block_scales((rows, padded), *blocks[:2], problem.s_major) for rows in (m, n))
    otype = TORCH_TYPES[problem.outdtype]
    return Operands(
        x, w, None, otype, scale_a, scale_b, out=poisoned((count, m, n), otype, make.place),
        addend=make.values(problem.outdtype, count, m, n, size=k**0.5) if problem.accumulate else None,
        recipe=problem.scale.removesuffix("/ue8m0") if blocks else "",
        layout=torch.tensor(sizes, dtype=torch.int32, device=make.place), groups=Groups(K_GROUPED),
    )  # fmt: skip
