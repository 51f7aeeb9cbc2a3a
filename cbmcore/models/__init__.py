"""The model protocol, the papers' models and the baselines."""
