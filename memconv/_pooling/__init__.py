"""Sums over pooling windows, and the MEX operator that is made of them."""
