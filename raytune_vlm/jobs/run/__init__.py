"""One run: its way from start to result, and its use once saved."""
