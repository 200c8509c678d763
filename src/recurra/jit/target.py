"""What LLVM is asked to generate code for."""

from typing import NamedTuple


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str = ""

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0]
