"""Builds a config's model with transformers, on the meta device, where it takes no memory."""

import contextlib
import itertools
import re
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from aiter_gemm.core.errors import InputError

from .config import QUANTIZATION_KEYS, Config

_RECORD_INSTEAD = (
    "record its products with `aiter-gemm run --record shapes -- COMMAND`, and give that folder to `aiter-gemm tune -i`"
)
_TASKS = "FOR_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", ""
# With these a config can name code or kernels for transformers to fetch and run.
_NAMES_CODE = re.compile(r"_.*|auto_map|custom_pipelines|.*_implementation.*")
_POSITIVE = "hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size"
_WIDTH = re.compile(r".*(hidden_size|intermediate_size|_dim|_rank)")
_INTEGER = re.compile(r".*(size|dim|rank|heads|layers?|experts|per_tok)")
# Each of these may become a module, so a huge number would never finish.
_MOST = {re.compile(r"n(um)?_.*layers?|(en|de)coder_layers|depth"): 2**10, re.compile(r"n(um)?_.*experts"): 2**16}


def build(config: Config, may_run_code: bool) -> Any:
    """The whole model if transformers has it, and otherwise the language model inside it."""
    if not config.text("model_type"):
        raise InputError(f"{config.origin}: this has no model_type, so it is not a Hugging Face model's config")
    with contextlib.nullcontext() if may_run_code else _without_hub_kernels():
        transformers = _transformers()
        with _quiet(transformers):
            return _first_that_builds(transformers, config, may_run_code)


def _first_that_builds(transformers: ModuleType, config: Config, may_run_code: bool) -> Any:
    is_known = config.text("model_type") in transformers.CONFIG_MAPPING
    takes_own_code = may_run_code and config.has("auto_map") and not is_known
    unread, errors = [], []
    for each in [config] if takes_own_code else config.with_text_configs():
        try:
            if takes_own_code:
                return _with_its_own_code(transformers, each)
            if (kind := _config_class(transformers, each)) is None:
                continue
            # Under another name, code of its own may have changed the architecture that it began from.
            if each.has("auto_map") and not is_known and (ignored := _unread_widths(kind, each)):
                unread += ignored
                continue
            return _from_values(transformers, kind, each)
        except InputError:
            raise
        except Exception as error:  # A model's constructor can raise anything about a bad value.
            errors.append(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
    name, library = repr(config.text("model_type")[:80]), f"transformers {transformers.__version__}"
    if errors:
        raise InputError(
            f"{config.origin}: {library} cannot build {name} from this config ({errors[0]}).\n"
            f"Mend that, or {_RECORD_INSTEAD}."
        )
    nearest = f", and the nearest that it has would ignore {', '.join(unread)}" if unread else ""
    own_code = "pass --trust-remote-code to run the model's own code, " * config.has("auto_map")
    raise InputError(
        f"{config.origin}: {library} has no architecture {name}{nearest}.\n"
        f"Upgrade transformers, {own_code}or {_RECORD_INSTEAD}."
    )


@contextlib.contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Where the package `kernels` is installed, merely importing some models fetches code from the Hub and runs it."""
    is_hidden = sys.modules.setdefault("kernels", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["kernels"]


def _transformers() -> ModuleType:
    cure = '--model builds the model with transformers 5 or later; pip install "transformers>=5"'
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"{cure} ({error})") from None
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise InputError(f"{cure} (this is {transformers.__version__})")
    return transformers


@contextlib.contextmanager
def _quiet(transformers: ModuleType) -> Iterator[None]:
    """Its advice is about running the model."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(level)


def _named_class(transformers: ModuleType, config: Config) -> Any:
    """The model class that `architectures` names, if transformers has it."""
    for name in config.items("architectures", str):
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return None


def _config_class(transformers: ModuleType, config: Config) -> Any:
    """Engines go by `architectures`, so a model_type of the checkpoint's own is no obstacle."""
    if config.text("model_type") in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[config.text("model_type")]
    return getattr(_named_class(transformers, config), "config_class", None)


def _unread_widths(kind: Any, config: Config) -> list[str]:
    usual = kind()
    return [key for key in config.values if _WIDTH.fullmatch(key) and config.has(key) and not hasattr(usual, key)]


def _as_data(config: Config) -> dict[str, Any]:
    """Checked, and without all that could make transformers do more than build layers."""
    values = {}
    for key, value in config.values.items():
        if _NAMES_CODE.fullmatch(key) or key in (*QUANTIZATION_KEYS, "dtype", "torch_dtype"):
            continue
        most = next((most for pattern, most in _MOST.items() if pattern.fullmatch(key)), None)
        if isinstance(value, dict):
            value = _as_data(config.section(key))
        elif key in _POSITIVE and not isinstance(value, list | None):
            value = config.size(key)
        elif most and isinstance(value, int | float):
            value = config.size(key, low=-1, high=most)
        elif isinstance(value, float) and value.is_integer() and _INTEGER.fullmatch(key):
            value = int(value)
        values[key] = value
    return values


def _from_values(transformers: ModuleType, kind: Any, config: Config) -> Any:
    values = _as_data(config)
    values.pop("model_type", None)
    if "text_config" in kind.sub_configs and "text_config" not in values and "num_hidden_layers" in values:
        values = {"text_config": values}  # Left at the top, these sizes would give way to the defaults.
    named = _named_class(transformers, config)
    mappings = (getattr(transformers, f"MODEL_{task}MAPPING") for task in _TASKS)
    usual = (mapping[kind] for mapping in mappings if kind in mapping)
    for model in itertools.chain([named], usual):
        if model is not None and getattr(model, "config_class", None) is kind:
            with torch.device("meta"):
                return model(kind(**values, attn_implementation="eager"))  # type: ignore[misc]
    raise ValueError("architectures names none of its model classes")


def _with_its_own_code(transformers: ModuleType, config: Config) -> Any:
    built = transformers.AutoConfig.from_pretrained(config.home, trust_remote_code=True)
    name = next((name for name in config.section("auto_map").values if name.startswith("AutoModelFor")), "AutoModel")
    with torch.device("meta"):
        return getattr(transformers, name).from_config(built, trust_remote_code=True)
