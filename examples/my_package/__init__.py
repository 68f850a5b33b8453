"""A format and a task from outside raytune_vlm. docs/extending.md walks through them."""
