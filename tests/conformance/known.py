"""The errors that Batchlift is known to give, as known_errors.json lists them.

An error is known if its entry matches one of a row's "entries", which are shell patterns, and its
text contains that row's "message".
"""

import fnmatch
import json
import pathlib


def known_errors():
    return json.loads(pathlib.Path(__file__).with_name("known_errors.json").read_text())


def is_known(known, entry, message):
    return any(
        row["message"] in message
        and any(fnmatch.fnmatchcase(entry, pattern) for pattern in row["entries"])
        for row in known
    )
