"""Task, concept, leakage and alignment measures. Each is a function of plain tensors."""
