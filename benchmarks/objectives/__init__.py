"""DPO and GRPO beside TRL: python -m benchmarks.objectives."""
