"""Generates the LLVM IR of one layer's time loop: products, element-wise work and packing."""
