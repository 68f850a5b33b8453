"""The verbs. Only this package imports Ray."""
