"""Graphs as the preview and the report show them."""
