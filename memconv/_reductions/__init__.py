"""What `distance_conv` adds to the contraction: z-normalisation, ragged batches and reductions over positions."""
