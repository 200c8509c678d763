"""Recurra's own file: a spec as text, and its weights, in one safetensors file."""

from recurra.storage.description import describe, parse

__all__ = ["describe", "parse"]
