"""The failures that are explained in words rather than by a traceback."""


class UserError(Exception):
    """The recipe or the data is at fault. The command exits with status 2."""


class RunError(Exception):
    """The run cannot go on, and trying again unchanged would not help. The command exits with status 1."""


class RecordError(Exception):
    """One record is unusable. It is listed in rejects.jsonl and reading goes on."""


class EmptyRecord(RecordError):
    """A well-formed record with nothing to learn from. It is listed, but not held against `data.max_rejected`."""
