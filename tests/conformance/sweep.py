"""Compares vmap, alone and with derivatives, with the loop on PyTorch's own test databases."""

import argparse
import collections
import functools
import gc
import json
import os
import pathlib
import re
import sys
import warnings
import zlib
from unittest import mock

from known import is_known, known_errors

SCORED = ("vectorised", "looped", "error", "wrong", "crash")
SLICE_SHARE, SLICE_SAMPLES = 6, 2


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser("scripts/conformance", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", type=re.compile, help="regular expressions for whole entry names")
    add("--library", choices=("batchlift", "torch.func"), default="batchlift")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cuda may be the stand-in")
    add("--samples", type=positive, help="at most this many samples of each entry and dtype")
    add("--slice", action="store_true", help="the fixed part that CI runs")
    add("--jobs", type=positive, default=os.cpu_count(), help="processes at a time")
    add("--results", type=pathlib.Path, help="JSON lines to add to; entries in it are not rerun")
    add("--verbose", action="store_true", help="list every finding, with loops and known errors")
    options = parser.parse_args()
    options.samples = options.samples or (SLICE_SAMPLES if options.slice else None)
    return options


def is_selected(name, options):
    if options.slice and zlib.crc32(name.encode()) % SLICE_SHARE:
        return False
    return not options.only or any(pattern.fullmatch(name) for pattern in options.only)


def earlier_records(path, settings):
    """What an earlier run with these settings finished. A line that it left half written goes."""
    if not path or not path.exists():
        return []
    whole, newline, _ = path.read_bytes().rpartition(b"\n")
    try:
        records = [json.loads(line) for line in whole.splitlines()]
        matching = records and all(record["settings"] == settings for record in records)
    except (ValueError, KeyError, TypeError):
        matching = False
    if not matching and path.stat().st_size:
        sys.exit(f"{path} does not hold results of a run with {settings}")
    os.truncate(path, len(whole + newline))
    return records


def load_entries(device):
    if device == "cpu":
        import torch
        from databases import entries

        return entries(device, torch.get_rng_state)
    sys.path.append(str(pathlib.Path(__file__).parents[1] / "cuda"))
    import gpu  # isort: skip
    import torch

    # The databases would ask the GPU what it can do, after which no forked process could use it.
    with mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0):
        from databases import entries

    return entries(device, lambda: torch.cat([torch.get_rng_state(), gpu.rng_state()]))


def sweep(options):
    settings = {"library": options.library, "samples": options.samples}
    settings |= {} if options.device == "cpu" else {"device": options.device}
    records = {record["entry"]: record for record in earlier_records(options.results, settings)}

    found = load_entries(options.device)

    import torch
    from checks import LIBRARIES
    from isolation import run_entries

    torch.set_num_threads(1)  # forked processes cannot use a thread pool
    library = LIBRARIES[options.library]()
    selected = {name: cases for name, cases in found.items() if is_selected(name, options)}
    if not selected:
        sys.exit("no entry has such a name")
    warnings.simplefilter("ignore")
    # What is set up on first use is then set up once, before the forks.
    library.module.jvp(library.module.vmap(torch.sin), (torch.ones(1),), (torch.ones(1),))
    with torch.autograd.forward_ad.dual_level():
        torch.autograd.forward_ad.make_dual(torch.ones(1), torch.ones(1))
    gc.freeze()
    missing = {
        name: functools.partial(cases, options.samples)
        for name, cases in selected.items()
        if name not in records
    }
    with open(options.results or os.devnull, "a") as file:
        for record in run_entries(library, missing, options.jobs):
            records[record["entry"]] = record
            print(json.dumps(record | {"settings": settings}), file=file, flush=True)
    return [records[name] for name in selected]


def list_findings(records, verbose):
    """Prints what needs attention, like findings together, and returns how many there are."""
    known, unexpected = known_errors(), 0
    for record in records:
        groups = collections.defaultdict(list)
        for finding in record["findings"]:
            outcome, message = finding["outcome"], finding["message"]
            expected = outcome == "looped" or (
                outcome == "error" and is_known(known, record["entry"], message)
            )
            unexpected += not expected
            if verbose or not expected:
                groups[outcome, finding["check"] if verbose else None].append(finding)
        for (outcome, _), (first, *others) in groups.items():
            more = f" and {len(others)} more" if others else ""
            print(f"{outcome}: {record['entry']} ({first['check']}){more}: {first['message']}")
    return unexpected


def main():
    options = parse_arguments()
    records = sweep(options)
    unexpected = list_findings(records, options.verbose)
    counts = sum(
        (collections.Counter(record["counts"]) for record in records), collections.Counter()
    )
    total = sum(counts[outcome] for outcome in SCORED)
    print(f"\n{options.library}: {total} checks of {len(records)} entries")
    for outcome in SCORED:
        print(f"{outcome:>12} {counts[outcome]:8} {counts[outcome] / max(total, 1):8.2%}")
    print(f"{counts['rejected']} more fail as the loop does")
    return 1 if unexpected and options.library == "batchlift" else 0


if __name__ == "__main__":
    sys.exit(main())
