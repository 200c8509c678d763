"""Weights in and out of other systems' layouts."""

from recurra.weights.transfer import SYSTEMS, exported, imported, views

__all__ = ["SYSTEMS", "exported", "imported", "views"]
