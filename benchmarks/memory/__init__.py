"""What the memory tools gain on networks of several kinds."""
