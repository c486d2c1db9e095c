"""Cost models as JSON files."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from ....core.device import Device
from ....core.errors import InputError
from ....core.problem import Solution
from .model import BANDS, FAMILIES, Band, Config, Family, Model
from .work import KERNELS, Costs

T = TypeVar("T")
FOLDER, FORMAT = "costs", 1
OPENING = '{\n "cost_model"'
_MAX_BYTES, _MAX_CONFIGS, _MAX_NUMBER = 1 << 20, 64, 1e9


class _Value(NamedTuple):
    """A part of a file, which knows its place there."""

    held: Any
    where: str

    def refuse(self, expected: str) -> NoReturn:
        raise InputError(f"{self.where} is {json.dumps(self.held)[:60]}; expected {expected}")

    def field(self, name: str) -> "_Value":
        if not isinstance(self.held, dict) or name not in self.held:
            self.refuse(f"an object with {name!r}")
        return _Value(self.held[name], f"{self.where}/{name}")

    def fields(self, allowed: Collection[str] = ()) -> dict[str, "_Value"]:
        if not isinstance(self.held, dict) or (allowed and not set(self.held) <= set(allowed)):
            self.refuse("an object" + f" with some of {', '.join(allowed)}" * bool(allowed))
        return {name: self.field(name) for name in self.held}

    def items(self, least: int, most: int) -> list["_Value"]:
        if not isinstance(self.held, list) or not least <= len(self.held) <= most:
            self.refuse(f"a list of {most if least == most else f'at most {most}'}")
        return [_Value(each, f"{self.where}/{at}") for at, each in enumerate(self.held)]

    def number(self) -> float:
        if type(self.held) not in (int, float) or not 0 <= self.held <= _MAX_NUMBER:
            self.refuse(f"a number from 0 to {_MAX_NUMBER:g}")
        return float(self.held)

    def text(self) -> str:
        return self.held if isinstance(self.held, str) else self.refuse("a string")

    def unless_null(self, parse: Callable[["_Value"], T]) -> T | None:
        return None if self.held is None else parse(self)


def read_model(path: Path) -> Model:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"larger than {_MAX_BYTES >> 20} MiB")
        top = _Value(json.loads(data), f"{path}: ")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a cost model in JSON ({error})") from None
    if not isinstance(top.held, dict) or "cost_model" not in top.held:
        raise InputError(f"{path}: not a cost model, as it has no 'cost_model'")
    if top.held["cost_model"] != FORMAT:
        top.field("cost_model").refuse(f"{FORMAT}, the format that this release reads")
    device = Device(top.field("gfx").text(), int(top.field("cu_num").number()), top.field("device").text())
    families = {name: _family(each) for name, each in top.field("families").fields(FAMILIES).items()}
    return Model(device, top.field("peak_bw").number(), families)


def _family(value: _Value) -> Family:
    loops = {name: _costs(each) for name, each in value.field("loops").fields().items()}
    bands = value.field("up_to_M").fields([str(most) for most in BANDS])
    return Family(loops, {int(most): _band(each) for most, each in bands.items()})


def _band(value: _Value) -> Band:
    configs = tuple(map(_config, value.field("configs").items(0, _MAX_CONFIGS)))
    of_torch = value.field("torch").unless_null(_costs)
    return Band(configs, of_torch, value.field("least_gain").unless_null(_Value.number))


def _config(value: _Value) -> Config:
    from .. import registry  # which imports this module

    if (kernel := value.field("kernel")).text() not in KERNELS:
        kernel.refuse(f"one of {', '.join(KERNELS)}")
    params, allowed = value.field("params"), registry.KERNELS[kernel.held].parameters
    for name in ("block_m", "block_n"):
        params.field(name)
    for name, each in params.fields([name for name in allowed if name != "split"]).items():
        if type(each.held) is not int or each.held not in allowed[name]:
            each.refuse(f"one of {', '.join(map(str, allowed[name]))}")
    solution = Solution.of("triton", kernel.held, **params.held)
    least, most = (each.number() for each in value.field("loads").items(2, 2))
    return Config(solution, _costs(value.field("costs")), (least, most))


def _costs(value: _Value) -> Costs:
    costs = Costs._make(each.number() for each in value.items(len(Costs()), len(Costs())))
    return costs if costs.launch else value.refuse("a first cost, that of a launch, above 0")


def model_text(model: Model) -> str:
    def rounded(costs: Costs | None) -> list[float] | None:
        return costs and [float(f"{each:.4g}") for each in costs]

    def of_band(band: Band) -> dict[str, Any]:
        configs = [
            {"kernel": solution.kernel, "params": dict(solution.params), "loads": loads, "costs": rounded(costs)}
            for solution, costs, loads in band.configs
        ]
        return {"torch": rounded(band.torch), "least_gain": band.least_gain, "configs": configs}

    families = {
        name: {
            "loops": {loop: rounded(costs) for loop, costs in sorted(loops.items())},
            "up_to_M": {most: of_band(band) for most, band in sorted(bands.items())},
        }
        for name, (loops, bands) in sorted(model.families.items())
    }
    arch, units, card = model.device
    top = {"cost_model": FORMAT, "gfx": arch, "cu_num": units, "device": card, "peak_bw": model.bandwidth}
    text = json.dumps({**top, "counts": Costs._fields, "families": families}, indent=1)
    # Whatever holds only numbers and names goes on one line.
    return re.sub(r"[\[{]\n[^\[\]{}]*[\]}]", lambda found: json.dumps(json.loads(found[0])), text) + "\n"
