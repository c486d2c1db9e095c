"""Routes a model as an engine loads it, which is before the engine sizes its cache, compiles or captures anything."""

import contextlib
import contextvars
import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ...backends.pytorch.ops import linear as torchs_linear
from ...core.device import as_current
from ...core.errors import Declined, cause_of
from ...core.threads import in_new_thread
from ...core.warning import logger, warn_once
from ...dispatch import state
from ...ops import path
from ..run import session
from . import contest, gated, layers, low_bit, products
from .contest import Contest
from .layers import Route
from .products import Run
from .ranks import Ranks

# The loaders that read a checkpoint. The others bring weights that are already in the layout of the engine's kernel.
_OF_CHECKPOINTS = (
    "auto", "dummy", "fastsafetensors", "hf", "instanttensor", "mistral", "npcache", "pt", "runai_streamer",
    "safetensors",
)  # fmt: skip
_ON_ANOTHER_RANK = "another rank keeps the engine's kernel, or has other rows for it"


class Engine(NamedTuple):
    name: str  # with its version
    linear: type[Module]  # the base classes of its layers
    embedding: type[Module]
    swiglu: type[Module]
    route: Callable[[Any, Module], Route]  # of a layer in a model. It raises `Declined`.
    dtype: torch.dtype  # of the activations
    load_format: str
    group: Any  # the tensor-parallel ranks
    why_not: str | None  # all layers must be left alone
    is_invariant: bool  # whether its own switch for batch invariance is on


def take_charge() -> None:
    """`aiter-gemm run` has put us behind `F.linear`, which the engines call.

    There we would be our own rival, spoil a batch-invariant mode, and get into compiled graphs that are cached as the
    engine's own.
    """
    session.engine_is_in_charge()
    torch.nn.functional.linear = torch._C._nn.linear = torchs_linear


def warn_of(engine: str, error: Exception) -> None:
    warn_once(engine, f"cannot hook this version of {engine} ({cause_of(error)}), so it runs as it would without us")


class Loading:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ranks = engine, Ranks(engine.group)
        state.set_batch_invariant(engine.is_invariant)
        self.routed: list[tuple[str, str]] = []  # each layer's name and kind
        self._kinds: dict[Module, str] = {}
        self._reasons: dict[str, str | None] = {}  # by kind, why the engine's kernel stays
        self._choices: dict[str, str] = {}  # by kind, what the tables give
        self._low_bit: dict[Module, str | None] = {}  # the reason for each layer that was decided as it was loaded
        self._gated: dict[Module, Callable[[Run], layers.Changes]] = {}  # how each routed layer would take SwiGLU
        self._finished: set[Module] = set()  # A draft model may share layers with its target.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the engine's loading, to meet low-bit layers before it repacks them."""
        methods = []

        def on_parameter(layer: Any, name: str, parameter: Tensor) -> None:
            is_new = isinstance(layer, self._engine.linear) and layer not in self._low_bit
            if is_new and low_bit.holds_codes(name, parameter):
                self._low_bit[layer] = f"its weights come from the loader {self._engine.load_format!r}"
                if self._engine.load_format in _OF_CHECKPOINTS and not self._engine.why_not:
                    methods.append(layer.quant_method)
                    layer.quant_method.process_weights_after_loading = self._process

        try:
            with torch.nn.modules.module.register_module_parameter_registration_hook(on_parameter):
                yield
        finally:
            for method in methods:
                vars(method).pop("process_weights_after_loading", None)

    def _process(self, layer: Any) -> None:
        vars(layer.quant_method).pop("process_weights_after_loading", None)
        kind = self._kinds[layer] = contest.kind_of(layer, low_bit.kernel_of(layer))
        if kind not in self._reasons:
            # This thread allocates from the engine's pool for weights, which it discards when it sleeps.
            decide = functools.partial(self._decide_low_bit, kind, layer)
            in_new_thread(functools.partial(contextvars.copy_context().run, decide))
        repacked, reason = None, self._reasons[kind]
        if reason is None:
            try:
                repacked = low_bit.Repacked(layer, self._engine.dtype)
            except Exception as error:
                reason = cause_of(error)
        if self._ranks.agree({self._offer("this layer", layer)} if repacked else set()) and repacked:
            repacked.take_over(layer)
            vars(layer).update(repacked.changes(layer, path.run))
            self._low_bit[layer], self._gated[layer] = None, functools.partial(repacked.changes, layer)
            self.routed.append((getattr(layer, "prefix", ""), kind))
        else:
            self._low_bit[layer] = reason or _ON_ANOTHER_RANK
            layer.quant_method.process_weights_after_loading(layer)

    def _decide_low_bit(self, kind: str, layer: Module) -> None:
        with as_current(next(layer.parameters()).device):
            self._decide({kind: functools.partial(low_bit.try_out, kind, layer, self._engine.dtype)})

    def finish(self, model: Module, prefix: str = "") -> None:
        """Routes the other layers, and fuses the gated MLPs."""
        found = layers.multiplying(model, self._engine.linear, self._engine.embedding)
        named = {prefix + name: layer for name, layer in found if layer not in self._finished}
        self._finished.update(named.values())
        left: dict[str, str | None] = {}
        routes: dict[str, tuple[Route, layers.Changes]] = {}
        trials: dict[str, Callable[[], Contest]] = {}
        for name, layer in named.items():
            if self._engine.why_not or layer in self._low_bit:
                left[name] = self._engine.why_not or self._low_bit[layer]
                continue
            try:
                route = self._engine.route(layer, model)
                kind = self._kinds[layer] = contest.kind_of(layer, route.kernel)
                routes[name] = route, route.changes(path.run)
                if kind not in self._reasons:
                    trials.setdefault(kind, functools.partial(self._try_out, kind, layer, route))
            except Exception as error:
                left[name] = cause_of(error)
        self._decide(trials)
        left |= {name: self._reasons[self._kinds[named[name]]] for name in routes}
        offers = {name: self._offer(name, named[name]) for name in routes if left[name] is None}
        agreed = self._ranks.agree(set(offers.values()))
        for name, (route, changes) in routes.items():
            if offers.get(name) in agreed:
                vars(named[name]).update(changes)
                self._gated[named[name]] = route.gated_changes or route.changes
                self.routed.append((name, self._kinds[named[name]]))
            else:
                left[name] = left[name] or _ON_ANOTHER_RANK
        for name, reason in left.items():
            logger().debug("%s: %s", name, f"left to {self._engine.name}, as {reason}" if reason else "routed")
            if reason:
                session.leave(name, reason)
        found_mlps = gated.mlps(model, self._engine.swiglu, self._gated)
        self._fuse({prefix + name: mlp for name, mlp in found_mlps if mlp.module not in self._kinds})

    def _fuse(self, mlps: dict[str, gated.Mlp]) -> None:
        """The rival is the routed projection with the engine's activation."""
        left: dict[str, str | None] = {}
        trials: dict[str, Callable[[], Contest]] = {}
        for name, mlp in mlps.items():
            kind = self._kinds[mlp.module] = f"SwiGLU of {self._kinds[mlp.projection]}"
            try:
                gated.require_plain(mlp, self._engine.linear, self._engine.dtype)
                if kind not in self._reasons:
                    trials.setdefault(kind, functools.partial(self._try_gated, kind, mlp))
            except Exception as error:
                left[name] = cause_of(error)
        self._decide(trials)
        left = {name: left.get(name) or self._reasons[self._kinds[mlp.module]] for name, mlp in mlps.items()}
        agreed = self._ranks.agree({name for name in mlps if left[name] is None})
        for name, mlp in mlps.items():
            if name in agreed:
                mlp.fuse(self._gated[mlp.projection](products.gating(path.run)))
                self.routed.append((name, self._kinds[mlp.module]))
            logger().debug(
                "%s: %s", name, "fused" if name in agreed else f"not fused, as {left[name] or _ON_ANOTHER_RANK}"
            )

    def _try_gated(self, kind: str, mlp: gated.Mlp) -> Contest:
        """Repacked bytes hold scales too, so they cannot be random."""
        layer, changes = mlp.projection, self._gated[mlp.projection]
        theirs = layers.twin(layer, {}) if layer in self._low_bit else contest.with_random_weights(layer)
        route = Route("SwiGLU", lambda run: changes(products.gating(run)), mlp.gated)
        return contest.try_out(kind, theirs, theirs, route, self._engine.dtype)

    def _offer(self, name: str, layer: Module) -> str:
        """Tables differ between hosts, and on one host if a rank has gone on tuning after another had to stop."""
        return f"{name} {self._choices[self._kinds[layer]]}" if layers.is_replicated(layer) else name

    def _try_out(self, kind: str, layer: Module, route: Route) -> Contest:
        theirs = contest.with_random_weights(layer)
        return contest.try_out(kind, theirs, theirs, route, self._engine.dtype)

    def _decide(self, trials: dict[str, Callable[[], Contest]]) -> None:
        """Whatever goes wrong in the engine's code or in ours, the engine's kernel stays."""
        contests: list[Contest] = []
        counts = Counter(self._kinds.values())
        for kind, trial in trials.items():
            with self._judging([kind]):
                contests.append(trial())
        with self._judging([each.kind for each in contests]):
            session.warm_up([each.weight._replace(layers=counts[each.kind]) for each in contests])
        while contests:
            with self._judging([contests[-1].kind]):
                self._race(contests.pop())
        if trials and torch.cuda.is_initialized():  # The engine gives its cache all memory that is free.
            gc.collect()
            torch.cuda.empty_cache()

    def _race(self, entered: Contest) -> None:
        contest.require_gain(self._engine.name, entered)
        self._choices[entered.kind] = contest.choices(entered)

    @contextlib.contextmanager
    def _judging(self, kinds: list[str]) -> Iterator[None]:
        reason = None
        try:
            yield
        except Declined as error:
            reason = str(error)
        except Exception as error:
            logger().debug("a trial of %s failed", kinds, exc_info=True)
            reason = f"a trial failed with {cause_of(error)}"
        self._reasons |= {kind: self._reasons.get(kind) or reason for kind in kinds}
