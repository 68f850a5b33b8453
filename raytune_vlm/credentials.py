"""The one rule for what is a secret in a URI. A recipe may not hold one, and no output shows one."""

import re

_NAME = r"(?:pass|pwd|token|secret|signature|credential(?!s?_?file)|(?:access|account|api|private)[_-]?key)"
_SECRET = re.compile(
    rf"""
    (?: (?<=s3://)[^\s/:?]{{0,256}}:                         # a bucket has no port
      | (?<=://)[^\s/:?\[]{{0,256}}:(?!\d{{1,5}}/)
    ) \S{{0,8192}}(?=@)                                      # a password, which may hold `/` and `@`
    | (?:(?<=http://)|(?<=https://))[^\s/?]{{1,8192}}(?=@)   # a token in a user name's place
    | (?P<name>[?&;](?:sig|key|auth|[\w.-]{{0,64}}{_NAME}[\w.-]{{0,64}})=)[^\s&'"]+
    | (?P<inner>(?:%3B|=)(?:pwd|password)(?:%3D|=))[^\s&'"]+  # in an ODBC connection string
    """,
    re.IGNORECASE | re.VERBOSE,
)
REFUSAL = "a URI is saved with the run, so it may not hold credentials; use the environment"


def without_secrets(text: str) -> str:
    return _SECRET.sub(lambda found: f"{found['name'] or found['inner'] or ''}***", text)


def holds_secret(uri: str) -> bool:
    return "://" in uri and bool(_SECRET.search(re.sub(r"\s", "_", uri)))
