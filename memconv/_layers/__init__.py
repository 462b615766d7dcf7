"""What the NNX and the Linen layers share."""
