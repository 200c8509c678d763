"""Recurra's own file: a spec as text, and its weights, in one safetensors file."""

from recurra.storage.description import PortableSpec, describe, parse
from recurra.storage.file import save

__all__ = ["PortableSpec", "describe", "parse", "save"]
