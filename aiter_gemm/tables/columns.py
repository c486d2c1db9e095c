"""Which of a user's own column names stand for ours, and which could change a shape in a way that we cannot tell."""

import re

from . import cells

_NAMES = {
    "dtype": "datatype precision indtype intype inputdtype inputtype adtype dtypea atype xdtype actdtype "
    "activationdtype qdtypea",
    "wdtype": "weightdtype weightsdtype weighttype wtype bdtype dtypeb btype",
    "outdtype": "outputdtype outputtype outtype otype odtype resultdtype",
    "B": "batch batches batchcount numbatches",
    "bias": "hasbias usebias withbias",
    "bpreshuffle": "preshuffle preshuffled shuffle shuffled isshuffled isbpreshuffled",
    "op": "operation",
    "calls": "count callcount numcalls ncalls occurrences",
}
# By `key`.
ALIASES = {alias: name for name, aliases in _NAMES.items() for alias in aliases.split()}
# Those of a column that names each shape's layer, the likeliest first.
LAYER = "layer", "layername", "layers", "module", "modulename", "name"
_MEANINGFUL = re.compile(
    r"trans(pose)?d?[abwx]?|[abwx]trans(pose)?d?|op[ab]|.*layout[abcd]?|.*major|.*dtype.*|.*datatype.*|[cd]type"
    r"|batchsize|bs|(num|n)?(groups|experts)|groupsize|blocksize|(w|weight|num)?bits?|quant(ization|type|mode)?"
    r"|scal(e[abwx]?|es|ing|etype|emode)|beta|stride[ab]|g|(is|use)?(fp8|fp4|int8|int4|awq|quantized|grouped)"
)


def key(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def holds_a_type(cell: str) -> bool:
    try:
        return bool(cells.dtype(cell))
    except ValueError:
        return False


def is_total(cell: str) -> bool:
    """Whether a label marks the row in which a spreadsheet adds up the others."""
    return cell.strip(" :").lower() in ("total", "totals", "subtotal", "grand total")


def could_matter(title: str, cell: str) -> bool:
    """Judges a column that was not understood by its title and its first cell. A `note` is the user's own."""
    name = key(title)
    if name.startswith("note") or ALIASES.get(name) == "calls":
        return False
    return name in ALIASES or bool(_MEANINGFUL.fullmatch(name)) or holds_a_type(cell)
