"""Conversations with zero, one or several images."""
