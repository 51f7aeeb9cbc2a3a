"""What the labels alone say: mutual information, the order of the concepts, and the best possible score."""
