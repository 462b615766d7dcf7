"""The windowed contraction under the similarity, distance and adder layers.

`metrics` defines each term and its derivatives, `convolve` makes a layer of one, `primitive` sums any term over
all windows, and `backend` chooses between `xla` and `pallas`. `reference` is the plain formula.
"""
