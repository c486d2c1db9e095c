"""DeepGEMM's settings for launches. They are the whole process's, and apply to our own kernels in every product.

A graph that is already captured keeps the launches that it had.
"""

import torch

from ...core import checks, settings
from ...core.device import identify
from ...dispatch import state


def set_num_sms(new_num_sms: int) -> None:
    """Allows a kernel whose blocks loop over their work at most this many, which leaves the other compute units free.

    0, or the device's own number, lifts the limit. The same table rows match, so results keep their bits.
    """
    count, units = checks.as_integer(new_num_sms), _units()
    if count is None or not 0 <= count <= units:
        raise ValueError(f"the number of SMs is {new_num_sms!r}; expected an integer from 0 to {units}")
    _change(settings.launches._replace(most_blocks=0 if count == units else count))


def get_num_sms() -> int:
    """The limit, or else the current device's number of compute units."""
    return settings.launches.most_blocks or _units()


def set_pdl(new_enable_pdl: bool | None) -> None:
    """Turns dependent launch on or off wherever a kernel has it. None, the default, leaves that to each solution."""
    _change(settings.launches._replace(pdl=None if new_enable_pdl is None else bool(new_enable_pdl)))


def get_pdl() -> bool:
    """Whether it has been turned on."""
    return bool(settings.launches.pdl)


def _units() -> int:
    place = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return identify(place).cu_num


def _change(launches: settings.Launches) -> None:
    if launches != settings.launches:
        settings.launches = launches
        state.drop_plans()
