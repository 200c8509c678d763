"""A net as a C library that needs neither Python nor Recurra."""

from recurra.export.library import c_library

__all__ = ["c_library"]
