"""Starting or joining Ray, its datasets, and the trainer with its workers."""
