"""Graphs, as the tokens of a walk along every edge."""
