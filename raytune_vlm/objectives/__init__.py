"""Losses over a language model's log-probabilities."""
