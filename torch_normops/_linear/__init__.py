"""Log-probabilities of a linear layer's output, which is only ever built a chunk at a time."""
