"""Pickles of patched models name `new_layer` here."""

from ..integrations.models.classes import new_layer

__all__ = ["new_layer"]
