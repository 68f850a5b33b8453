"""Loading, adapting, running and saving transformers models."""
