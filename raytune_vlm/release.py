"""Which release this is. A test holds it equal to the package's version."""

VERSION = "0.1.0"
