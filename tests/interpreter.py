"""Spares Triton's interpreter the half of its time that has no bearing on a result.

Each step is skipped if this Triton lacks what it changes.
"""

import dataclasses
import functools


def hasten(patch):
    import triton.language as tl
    from triton.runtime import interpreter

    # It works out whether each integer operation overflows, and outside debug mode ignores the answer.
    options = getattr(getattr(interpreter, "interpreter_builder", None), "options", None)
    if getattr(options, "sanitize_overflow", False) and not options.debug:
        patch.setattr(interpreter.interpreter_builder, "options", dataclasses.replace(options, sanitize_overflow=False))

    if hasattr(interpreter, "_patch_lang") and hasattr(interpreter, "GridExecutor"):
        _patch_the_language_once_a_launch(patch, interpreter, tl.core)


def _patch_the_language_once_a_launch(patch, interpreter, core):
    """It puts its own functions in `triton.language` again whenever one kernel function calls another."""
    patch_language, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def uses_core(function):
        return any(each is core for each in function.__globals__.values())

    def patch_once(function):
        if uses_core(function) in done:
            return None
        done.add(uses_core(function))
        return patch_language(function)

    def launch_afresh(self, /, *arguments, **keywords):
        done.clear()
        return launch(self, *arguments, **keywords)

    patch.setattr(interpreter, "_patch_lang", patch_once)
    patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
