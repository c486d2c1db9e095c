"""Finds and reads a Hugging Face model's `config.json` and `hf_quant_config.json`, as data."""

import json
import os
import re
from pathlib import Path
from typing import Any

from aiter_gemm.core.errors import InputError

from ..output import say

_MAX_BYTES = 16 << 20
_MAX_SIZE = 2**24
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_CONFIG, _MODELOPT = "config.json", "hf_quant_config.json"
_TEXT_KEYS = "text_config", "llm_config", "language_config"
QUANTIZATION_KEYS = "quantization_config", "compression_config"  # The second is compressed-tensors' old one.


class Config:
    """One object of the file, whose errors name the key at fault."""

    def __init__(self, values: dict[str, Any], origin: str, prefix: str = "") -> None:
        self.values, self.origin, self._prefix = values, origin, prefix

    @property
    def home(self) -> str:
        """The model's folder, or its name on the Hub."""
        return os.path.dirname(os.path.abspath(self.origin)) if os.path.exists(self.origin) else self.origin

    def with_text_configs(self) -> list["Config"]:
        """This one, and then that of the language model if it is nested inside."""
        return [self, *(self.section(key) for key in _TEXT_KEYS if self.has(key))]

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, expected: str) -> InputError:
        found = f"is {json.dumps(self.values[key])[:80]}" if key in self.values else "is missing"
        return InputError(f"{self.origin}: {self._prefix}{key} {found}; expected {expected}")

    def _get(self, key: str, kind: type, expected: str, default: Any) -> Any:
        value = _whole(self.values[key]) if self.has(key) else default
        if type(value) is not kind:
            raise self.error(key, expected)
        return value

    def size(self, key: str, default: int | None = None, low: int = 1, high: int = _MAX_SIZE) -> int:
        expected = f"an integer from {low} to {high}"
        value: int = self._get(key, int, expected, default)
        if not low <= value <= high:
            raise self.error(key, expected)
        return value

    def flag(self, key: str) -> bool:
        return bool(self._get(key, bool, "true or false", False))

    def text(self, key: str) -> str:
        return str(self._get(key, str, "text", ""))

    def items(self, key: str, kind: type) -> list[Any]:
        expected = f"a list of {'integers' if kind is int else 'names'}"
        values = list(map(_whole, self._get(key, list, expected, [])))
        if any(type(value) is not kind for value in values):
            raise self.error(key, expected)
        return values

    def section(self, key: str) -> "Config":
        return Config(self._get(key, dict, "an object", {}), self.origin, f"{self._prefix}{key}.")


def _whole(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


def read_config(model: str) -> Config:
    """`model` is the file, its folder, or a name on the Hugging Face Hub."""
    path = Path(os.path.expanduser(model))
    if model and os.path.exists(path):
        path = path / _CONFIG if path.is_dir() else path
        return _read(path, str(path))
    return _read(_download(model), model)


def read_modelopt_config(config: Config) -> Config | None:
    """The file beside the config in which NVIDIA's Model Optimizer says how it quantized the model."""
    if os.path.exists(config.origin):
        path = Path(config.origin.removesuffix(_CONFIG) + _MODELOPT)
        if os.path.lexists(path):
            return _read(path, str(path))
        # A config under a name of its own may share its folder with another model's files.
        if os.path.lexists(other := path.with_name(_MODELOPT)):
            say(f"{config.origin}: {other} is not read. If it is this model's, name the config {_CONFIG}.")
        return None
    from huggingface_hub import errors, hf_hub_download

    try:
        path = Path(hf_hub_download(config.origin, _MODELOPT))
    except Exception as error:
        is_absent = isinstance(error, errors.EntryNotFoundError)
        if isinstance(error, errors.LocalEntryNotFoundError):  # Offline, or from a mirror, whose 404 is its cause.
            is_absent = getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
        if not is_absent:
            say(f"{config.origin}: the Hub did not say whether it has an {_MODELOPT}, so it is taken to have none.")
        return None
    return _read(path, f"{config.origin}/{_MODELOPT}")


def _read(path: Path, origin: str) -> Config:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{origin}: cannot read the model's config ({error.strerror})") from None
    if len(content) > _MAX_BYTES:
        raise InputError(f"{origin}: this is too large for a config; name the model's folder or its config.json")
    try:
        values = json.loads(content, object_hook=_with_special_floats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: this is not JSON ({error})") from None
    if not isinstance(values, dict):
        raise InputError(f"{origin}: this is not a model's config; expected a JSON object")
    return Config(values, origin)


def _with_special_floats(values: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes an object for it, as in every Mamba-2's `time_step_limit`."""
    is_tagged = len(values) == 1 and values.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(values["__float__"]) if is_tagged else values


def _download(name: str) -> Path:
    if not _HUB_NAME.fullmatch(name) or name.endswith(".json"):
        raise InputError(f"--model is {name!r}, which is no file or folder, nor a name such as Qwen/Qwen2.5-7B")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(
            f'--model is {name!r}, which is no file or folder. To fetch a config, pip install "transformers>=5".'
        ) from None
    try:
        return Path(hf_hub_download(name, _CONFIG))
    except Exception as error:  # Its HTTP client's errors have no base in common with its own.
        raise InputError(
            f"--model is {name!r}, which is no file or folder, and the Hugging Face Hub did not give its config.json. "
            f"For a gated model, set HF_TOKEN. ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
        ) from None
