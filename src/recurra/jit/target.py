"""What LLVM is asked to generate code for."""

from typing import NamedTuple


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str = ""

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0]

    @property
    def address_bits(self) -> int:
        return 32 if self.architecture == "armv7" else 64
