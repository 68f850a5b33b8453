"""Predicts for an input of any size: in parts that are written as they are made, and joined at the end."""
