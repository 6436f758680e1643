"""Holds the runtime to the layout that docs/architecture.md draws."""

import re

import pytest
from folders import ROOT

# What each folder may include, besides what those may.
BUILDS_ON = {
    "aten": [],
    "value": ["aten"],
    "ops": ["value"],
    "dispatch": ["ops"],
    "vmap": ["dispatch"],
    "autodiff": ["vmap"],
    "control": ["compile"],
    "collectives": ["control"],
    "check": ["autodiff"],
    "graph": ["dispatch"],
    "compile": ["graph", "autodiff"],
    "factors": ["collectives"],
    "io": ["dispatch"],
    "onnx": ["control", "io"],
    "model": ["control"],
    "fortran": [],
    "generate": ["value"],
    "python": ["dispatch"],
    "include": [],
}
RUNTIME = ROOT / "runtime"


def below(folder):
    return {folder}.union(*map(below, BUILDS_ON[folder]))


def sources(folder):
    return [path for path in folder.rglob("*") if path.suffix in (".c", ".h", ".cpp", ".hpp")]


def included_folders(path):
    return set(re.findall(r'#include "([^"/]+)/', path.read_text()))


def test_every_folder_has_a_place_and_a_line_in_the_docs():
    assert {path.name for path in RUNTIME.iterdir() if path.is_dir()} == set(BUILDS_ON)
    page = (ROOT / "docs/architecture.md").read_text()
    assert [name for name in BUILDS_ON if f"| `runtime/{name}` |" not in page] == []


@pytest.mark.parametrize("folder", BUILDS_ON)
def test_includes_point_one_way(folder):
    strays = {
        path.name: included_folders(path) - below(folder) for path in sources(RUNTIME / folder)
    }
    assert {name: folders for name, folders in strays.items() if folders} == {}


def test_only_the_catalog_looks_into_op_names():
    comparison = re.compile(r"(strn?cmp|strstr|fnmatch)\([^;]*(op|base)->(name|stem)")
    assert {
        path.parent.name for path in sources(RUNTIME) if comparison.search(path.read_text())
    } == {"ops", "generate"}


@pytest.mark.parametrize("kind", ["derivatives", "onnx", "lowering", "factors"])
def test_other_rules_do_not_take_vmaps_call(kind):
    assert [
        path.name for path in sources(ROOT / "rules" / kind) if "batch_call" in path.read_text()
    ] == []
