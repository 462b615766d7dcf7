"""What `distance_conv` adds to the contraction: roots, z-normalisation, ragged batches and reductions."""
