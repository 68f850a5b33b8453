"""From a graph to a walk, from the walk to tokens, and back."""
