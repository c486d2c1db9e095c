"""The table that tuning writes when nobody names one."""

import re
from pathlib import Path

from aiter_gemm.core import environment
from aiter_gemm.core.device import Device
from aiter_gemm.tables import sources
from aiter_gemm.tables.rewriting import is_aiters


def file_stem(device: Device) -> str:
    return re.sub(r"[^a-z0-9]+", "_", f"{device.arch} {device.processors} {device.name}".lower()).strip("_")


def default_table(device: Device) -> tuple[Path, str | None]:
    """As in aiter, it is the first that aiter's variable names. With a remark, if that variable had a say."""
    name = f"{file_stem(device)}.csv"
    if not (listed := environment.path_list("AITER_CONFIG_GEMM_BF16")):
        return sources.user_folder() / name, None
    first = sources.with_home(listed[0])
    first = first / name if first.is_dir() else first
    if not is_aiters(first):
        return first, f"The table is {first}, from AITER_CONFIG_GEMM_BF16."
    own = sources.user_folder() / name
    return own, f"{first}, from AITER_CONFIG_GEMM_BF16, is in aiter's format and stays as it is. The table is {own}."
