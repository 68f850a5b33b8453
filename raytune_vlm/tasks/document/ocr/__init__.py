"""Finds the OCR of a page, and reads the files of each engine."""
