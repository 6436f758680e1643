"""Installs the build into a temporary folder, and uses it from there as a user would."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import archives
import numpy
import pytest
import torch
from folders import BUILD, ROOT

CONSUMER = ROOT / "tests/consumer"
MATERIAL = ROOT / "examples/material"
GRADIENTS = "2 0 6 6\n"


def run(*command, cwd, **variables):
    hidden = ("PYTHONPATH", "LD_LIBRARY_PATH")
    env = {name: value for name, value in os.environ.items() if name not in hidden} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder, cwd=ROOT)
    return next(folder.rglob("include/batchlift")).parents[1]


@pytest.fixture(scope="module")
def library(prefix):
    return next(prefix.rglob("libbatchlift.so"))


@pytest.fixture(scope="module")
def flags(prefix, library):
    def ask(*question):
        found = run(
            "pkg-config", *question, cwd=prefix, PKG_CONFIG_PATH=library.parent / "pkgconfig"
        )
        return [*found.split(), f"-Wl,-rpath,{library.parent}"]

    return ask


def test_the_library_exports_the_listed_symbols(prefix, library):
    exported = run("nm", "--dynamic", "--defined-only", "--just-symbols", library, cwd=prefix)
    listed = (ROOT / "packaging/exports.txt").read_text().split()
    assert sorted(exported.split()) == listed, "after adding a function, run scripts/exports"
    # mpi.h is the header of another library.
    paths = [path for path in prefix.glob("include/batchlift/*.h") if path.name != "mpi.h"]
    paths.append(ROOT / "runtime/dispatch/host.h")  # for the Python module, and not installed
    headers = "".join(path.read_text() for path in paths)
    assert sorted(re.findall(r"^BL_API [^(]*\b(bl_\w+)\(", headers, re.MULTILINE)) == listed


def test_the_library_is_versioned(prefix, library):
    assert "soname: [libbatchlift.so.0]" in run("readelf", "--dynamic", library, cwd=prefix)


def test_all_headers_are_installed(prefix):
    public = {path.name for path in ROOT.glob("runtime/include/batchlift/*.h*")}
    assert {path.name for path in prefix.glob("include/batchlift/*")} == public | {"ops.h"}


def test_a_c_program_builds_through_pkg_config(flags, tmp_path):
    options = ["-std=c11", "-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Werror"]
    found = flags("batchlift", "--cflags", "--libs")
    run("cc", *options, CONSUMER / "main.c", *found, cwd=tmp_path)
    assert run("./a.out", cwd=tmp_path) == GRADIENTS


@pytest.mark.parametrize("libdir", ["lib", "lib/x86_64-linux-gnu"])
def test_pkg_config_finds_the_folders_of_a_moved_prefix(libdir, flags, tmp_path):
    """Configuring is enough to make the package files, which go where Meson would put them."""
    libtorch = flags("batchlift", "--variable=libtorch")[0]
    options = ["--prefix=/first", f"--libdir={libdir}", f"-Dlibtorch={libtorch}"]
    run("meson", "setup", "-Dauto_features=disabled", *options, "build", ROOT, cwd=tmp_path)
    moved = tmp_path.resolve() / "moved"
    folder = moved / libdir / "pkgconfig"
    folder.mkdir(parents=True)
    installed = json.loads(run("meson", "introspect", "--installed", "build", cwd=tmp_path))
    for source, target in installed.items():
        if source.endswith(".pc"):
            shutil.copy(source, moved / Path(target).relative_to("/first"))
    for package in ("batchlift", "batchlift-cpp"):
        # Which of these is the default depends on how pkg-config was built.
        for guess in ("--define-prefix", "--dont-define-prefix"):
            question = [guess, package, "--cflags-only-I", "--libs-only-L"]
            found = run("pkg-config", *question, cwd=tmp_path, PKG_CONFIG_PATH=folder).split()
            paths = {flag[:2] + os.path.normpath(flag[2:]) for flag in found if str(moved) in flag}
            assert paths == {f"-I{moved}/include", f"-L{moved}/{libdir}"}


def test_the_cpp_header_finds_libtorch_through_pkg_config(prefix, flags, tmp_path):
    header = prefix / "include/batchlift/batchlift.hpp"
    found = flags("batchlift-cpp", "--cflags")
    assert "ATen/" in run("c++", "-std=c++20", "-M", header, *found, cwd=tmp_path)


def test_a_c_program_builds_through_cmake(library, tmp_path):
    run("cmake", "-GNinja", f"-DCMAKE_PREFIX_PATH={library.parent}/cmake", CONSUMER, cwd=tmp_path)
    assert f"needed by {library}" not in run("ninja", cwd=tmp_path), "the linker missed libtorch"
    assert run("./consumer", cwd=tmp_path) == GRADIENTS


def test_a_subproject_gives_the_library_and_nothing_else(tmp_path):
    shutil.copytree(CONSUMER, tmp_path, dirs_exist_ok=True)
    (tmp_path / "subprojects").mkdir()
    (tmp_path / "subprojects/batchlift").symlink_to(ROOT)
    run("meson", "setup", "build", "--wrap-mode=forcefallback", cwd=tmp_path)
    steps = run("ninja", "-C", "build", "-n", cwd=tmp_path)
    assert "libbatchlift.so" in steps
    assert not re.search("batchlift/(coverage|tests|examples)|_native", steps)


def test_the_fortran_example_runs(flags, tmp_path):
    source = ROOT / "examples/per_example_gradients.f90"
    found = flags("batchlift-fortran", "--cflags", "--libs")
    run("gfortran", "-std=f2018", "-Wall", "-Werror", source, *found, cwd=tmp_path)
    assert "match the formula" in run("./a.out", cwd=tmp_path)


def test_c_and_fortran_get_the_tangents_of_an_exported_law(library, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.export, "save", archives.save)
    runpy.run_path(MATERIAL / "export.py")
    expected = numpy.fromfile("expected.bin").reshape(10_000, 6, 6)

    run("cc", MATERIAL / "tangent.c", *flags("batchlift", "--cflags", "--libs"), cwd=tmp_path)
    run("./a.out", cwd=tmp_path)
    assert abs(numpy.fromfile("tangents.bin").reshape(-1, 6, 6) - expected).max() < 1e-14

    search = f"-DCMAKE_PREFIX_PATH={library.parent}/cmake"
    run("cmake", "-GNinja", search, MATERIAL, cwd=tmp_path, FC="gfortran")
    run("ninja", cwd=tmp_path)
    run("./tangent", cwd=tmp_path)
    found = numpy.fromfile("tangents.bin").reshape((6, 6, -1), order="F")
    assert abs(found - expected.transpose(1, 2, 0)).max() < 1e-14

    for name in "tangent.c", "tangent.f90":
        assert len((MATERIAL / name).read_text().splitlines()) < 25
    Path("material.pt2").unlink()
    stopped = subprocess.run("./tangent", capture_output=True, text=True)
    assert stopped.returncode == 1 and "cannot load material.pt2: No such file" in stopped.stderr


def test_the_tool_finds_its_samples(prefix, tmp_path):
    tool = prefix / "bin/batchlift-coverage"
    table = run(tool, "batching", "--only", "^cumsum$", "--format", "csv", cwd=tmp_path)
    assert ",cumsum,core reduction,FALSE,TRUE," in table


def test_the_python_module_runs(prefix, tmp_path):
    packages = next(prefix.rglob("batchlift/__init__.py")).parents[1]
    example = ROOT / "examples/per_example_gradients.py"
    assert "matches autograd" in run(sys.executable, example, cwd=tmp_path, PYTHONPATH=packages)
