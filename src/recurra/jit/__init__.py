"""From Python to machine code: an IR builder, LLVM, a loader and a disk cache."""
