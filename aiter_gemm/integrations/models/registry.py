"""The kinds of layers that `patch` routes."""

from torch import nn

from .awq_gptq import Awq, Gptq, OtherBackend
from .compressed import BothInFp8, WeightsOnly
from .dense import Dense
from .experts import Experts
from .fp8 import ByRows, Fbgemm, FineGrained, Fp8Experts
from .functional import Functional
from .gated import Gated
from .kind import Kind
from .mxfp4 import Mxfp4Block, Mxfp4Experts

GATED = Gated()
# The first that owns a layer has it, so a subclass comes before its base.
_KINDS = (
    FineGrained(), ByRows(), Fbgemm(), WeightsOnly(), BothInFp8(), Dense(),
    Awq(), Gptq(), OtherBackend(),
    Fp8Experts(), Mxfp4Experts(), Mxfp4Block(), Experts(), Functional(), GATED,
)  # fmt: skip
KINDS: dict[str, Kind] = {kind.name: kind for kind in _KINDS}


def kind_of(layer: nn.Module) -> Kind | None:
    return patched_as(layer) or next((kind for kind in _KINDS if kind.owns(layer)), None)


def patched_as(layer: nn.Module) -> Kind | None:
    return KINDS.get(getattr(type(layer), "_patched_as", ""))
