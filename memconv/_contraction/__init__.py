"""The windowed contraction under the similarity, distance, adder and custom layers.

`convolve` makes a layer of a term, `primitive` sums any term over all windows and differentiates that sum, and
`backend` hands it to one of `backends`, as the `formula` that `simplify` has made of it.
"""
