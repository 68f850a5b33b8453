"""GUI agents: finding elements on a screenshot, and choosing the next action."""
