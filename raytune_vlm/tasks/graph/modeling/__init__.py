"""The graph transformer: what it starts from, its layers, its losses and its export."""
