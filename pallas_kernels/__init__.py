"""Mosaic GPU kernels that sum an elementwise term over the windows of a convolution.

`position_sums` and `kernel_sums` lay the operands out and walk the geometry, `skeleton` is the loop that both run,
and `tiles` is the rule that sizes it. `cards` and `geometry` can be imported without Mosaic.
"""
