"""The reference back end: schedules run with NumPy, slowly and plainly."""

from recurra.reference.program import Program

__all__ = ["Program"]
