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
        return 64 if self.architecture.endswith("64") else 32

    @property
    def relocation_model(self) -> str:
        """Position-independent, but for WebAssembly, where that would need a dynamic linker."""
        return "static" if self.architecture == "wasm32" else "pic"

    @property
    def function_attributes(self) -> str:
        """A large frame is probed page by page, so that it cannot reach past a stack's guard.

        Windows has a routine for that, which LLVM calls unasked, and wants unwind tables.
        """
        stack = "uwtable" if "windows" in self.triple else '"probe-stack"="inline-asm"'
        return f'noinline nounwind "no-builtins" "no-jump-tables"="true" {stack}'
