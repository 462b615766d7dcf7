"""Mosaic GPU kernels that sum an elementwise term over the windows of a convolution.

`position_sums`, `kernel_sums`, `folding` and `scattering` are the entry points, `skeleton` is the loop that all kernels
run, and `tiles` is the rule that sizes it. `cards`, `geometry` and `work` can be imported without Mosaic.
"""
