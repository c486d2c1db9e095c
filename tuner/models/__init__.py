"""Shapes from a Hugging Face model's config."""

from .step import Serving, shapes_of

__all__ = ["Serving", "shapes_of"]
