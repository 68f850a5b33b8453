"""What needs a live browser: scoring on MiniWoB, and collecting data."""
