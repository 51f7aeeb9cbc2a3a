"""Speed and memory, against peers where there are any. docs/performance.md has the current figures."""
