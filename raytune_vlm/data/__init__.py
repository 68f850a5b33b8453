"""Source files, shards, the plan and packing. Nothing here imports torch."""
