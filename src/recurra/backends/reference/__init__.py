"""The reference back end: schedules run with NumPy, slowly and plainly."""

from recurra.backends.reference.program import ReferenceProgram

__all__ = ["ReferenceProgram"]
