"""The people who answer a model's questions, and the rule that weighs their answers."""
