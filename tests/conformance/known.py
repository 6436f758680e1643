"""The errors that Batchlift is known to give, as docs/internals/conformance.md lists them."""

import fnmatch
import pathlib
import re

PAGE = pathlib.Path(__file__).parents[2] / "docs/internals/conformance.md"


def known_errors():
    """(patterns of entries, words of the message) for each row of the page's last table."""
    section = PAGE.read_text().partition("## Remaining errors")[2]
    rows = [line.split("|") for line in section.splitlines() if line.startswith("| `")]
    return [(re.findall("`(.*?)`", row[1]), row[2].strip().strip('"')) for row in rows]


def is_known(known, entry, message):
    return any(
        words in message and any(fnmatch.fnmatchcase(entry, pattern) for pattern in patterns)
        for patterns, words in known
    )
