"""What the benchmarks share: timing, data, and the other side of each comparison."""
