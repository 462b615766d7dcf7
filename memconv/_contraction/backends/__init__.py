"""The ways to compute a `Sum`. Each takes one, and knows no other back end."""
