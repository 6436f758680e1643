"""Runs the code in the README and the docs.

A block is either made of excerpts from a source file that the tests run, or part of its page's
program: the other blocks of its language on that page, in order.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from folders import BUILD, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SUFFIXES = {"c": ".c", "cpp": ".cpp", "python": ".py", "fortran": ".f90"}


def squeezed(code):
    return re.sub(r"\s+", "", code)


@functools.cache
def sources(language):
    folders = ["examples", "rules", "runtime", "tests"]
    files = [path for name in folders for path in (ROOT / name).rglob(f"*{SUFFIXES[language]}")]
    return [squeezed(path.read_text()) for path in files]


def is_excerpt(block, language):
    parts = [squeezed(part) for part in block.split("\n\n")]
    return any(all(part in text for part in parts) for text in sources(language))


def program(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
    return "\n".join(block for block in blocks if not is_excerpt(block, language))


def run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


PROGRAMS = [(page, language) for page in PAGES for language in SUFFIXES if program(page, language)]


@pytest.mark.parametrize(("page", "language"), PROGRAMS, ids=lambda x: getattr(x, "name", x))
def test_a_page_s_program_runs(page, language, tmp_path):
    source = tmp_path / f"page{SUFFIXES[language]}"
    source.write_text(program(page, language))
    assert language in ("c", "python"), "code in other languages must be an excerpt of an example"
    if language == "python":
        run([sys.executable, source], tmp_path)
        return
    includes = [f"-I{ROOT}/runtime/include", f"-I{BUILD}/runtime/include"]
    libraries = [f"-L{BUILD}", "-lbatchlift", "-lm", f"-Wl,-rpath,{BUILD}"]
    # As in batchlift.pc: conda's linker would take the libtorch of its own prefix.
    libraries.append(f"-Wl,-rpath-link,{Path(torch.__file__).parent}/lib")
    flags = ["-std=c11", "-Wall", "-Wpedantic", "-Werror"]
    run([os.environ.get("CC", "cc"), *flags, *includes, source, *libraries], tmp_path)
    run([tmp_path / "a.out"], tmp_path)


def test_the_readme_and_the_tutorial_have_programs():
    assert {(PAGES[0], "c"), (ROOT / "docs/tutorial.md", "c")} <= set(PROGRAMS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.S | re.M)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in readme] == []


def test_the_reference_names_every_public_function():
    headers = "".join(path.read_text() for path in (ROOT / "runtime").rglob("batchlift/*.h"))
    names = set(re.findall(r"BL_API [^(;]*?(bl_\w*[a-z])\(", headers))
    known = set(re.findall(r"bl_\w+", (ROOT / "docs/api.md").read_text()))
    assert len(names) > 50
    assert sorted(name for name in names if not {name, name.removesuffix("_with")} & known) == []
