"""Mosaic GPU kernels that sum an elementwise term over the windows of a convolution.

`position_sums` and `kernel_sums` are the entry points, `skeleton` is the loop that all kernels run, and `tiles` is the
rule that sizes it. `cards` and `geometry` can be imported without Mosaic.
"""
