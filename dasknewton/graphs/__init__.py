"""The partition grid, blockwise operations and their trees, the passes, and row sampling. Builds, never computes."""
