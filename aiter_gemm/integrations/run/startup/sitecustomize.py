"""Every Python that the command starts runs this first. It waits for `import torch`, and until then imports nothing.

That Python may be an old one, or lack the package.
"""

import os
import sys

_WATCHED = "torch", "aiter_gemm"


class _Watcher:
    """Hooks torch once it is imported. If it is our package that imports it, that must be whole too."""

    def __init__(self) -> None:
        self.finding = set()  # type: set[str]
        self.loading = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in _WATCHED or name in self.finding:
            return None
        from importlib.util import find_spec

        self.finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self.finding.remove(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: object, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: object) -> None:
        spec, watcher = vars(module)["__spec__"], self._watcher
        spec.loader = vars(module)["__loader__"] = self._loader
        watcher.loading += 1
        try:
            spec.loader.exec_module(module)
        finally:
            watcher.loading -= 1
        if not watcher.loading and "torch" in sys.modules and watcher in sys.meta_path:
            # Another thread may be going through the list.
            sys.meta_path = [each for each in sys.meta_path if each is not watcher]
            spec._initializing = False  # The package's import waits for a thread, which would wait for this import.
            _hook()


def _hook() -> None:
    try:
        from aiter_gemm.integrations.run.hook import install

        install()
    except Exception as error:  # The program runs as it would without us, and the summary says why.
        try:
            with open(os.path.join(os.environ["AITER_GEMM_RUN"], "failures"), "ab") as file:
                file.write(f"{sys.executable}: {' '.join(str(error).split())}\n".encode(errors="replace"))
        except (OSError, KeyError):
            pass


def _give_way() -> None:
    """Runs the `sitecustomize` that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this


if __name__ == "sitecustomize":
    if os.environ.get("AITER_GEMM_RUN"):
        if "torch" in sys.modules:
            _hook()
        else:
            sys.meta_path.insert(0, _Watcher())  # type: ignore[arg-type]
    _give_way()
