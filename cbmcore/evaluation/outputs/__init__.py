"""What a run stores beside its metrics: predictions, mistakes, and the data of figures."""
