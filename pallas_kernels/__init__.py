"""Mosaic GPU kernels that sum an elementwise term over the windows of a convolution.

`position_sums`, `kernel_sums`, `both_sums`, `folding` and `scattering` are the entry points, `skeleton` is the loop
that they all run, and `tiles` is the rule that sizes it. `cards`, `geometry`, `tiles` and `work` need no Mosaic.
"""
