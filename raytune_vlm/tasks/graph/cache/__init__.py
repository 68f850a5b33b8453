"""Graphs as the cache holds them: rows of shards, and arrays of whole sets and large graphs."""
