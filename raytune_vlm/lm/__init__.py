"""Language models, below any task: conversations, tokens, packs, and a model's log-probabilities and generation."""
