"""A format and a task from outside raytune_vlm. docs/architecture.md walks through them."""
