"""The one training loop and what it needs. Nothing here imports Ray."""
