"""The graph formats, from a source's files to examples."""
