"""What someone sees who sets the project up with the wrong tools or the wrong libtorch."""

import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from folders import BUILD, ROOT

VERSIONS = (ROOT / "packaging/torch-versions.txt").read_text().split()
OWN_VERSION = torch.__version__.split("+")[0]


def run(*command, **options):
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def libtorch_that_claims(folder, major, minor, patch):
    """Enough of a libtorch to configure a build with: a version, and the real libraries."""
    (folder / "include/ATen").mkdir(parents=True)
    header = folder / "include/torch/csrc/api/include/torch/version.h"
    header.parent.mkdir(parents=True)
    version = {"MAJOR": major, "MINOR": minor, "PATCH": patch}
    header.write_text("".join(f"#define TORCH_VERSION_{k} {v}\n" for k, v in version.items()))
    real = run("python", ROOT / "packaging/locate_torch.py").stdout.strip()
    (folder / "lib").symlink_to(f"{real}/lib")
    return f"-Dlibtorch={folder}"


def waits_for_the_self_check(build):
    """For the library and for the Python module."""
    targets = json.loads(run("meson", "introspect", "--targets", build).stdout)
    files = [target["filename"][0] for target in targets if target["type"].startswith("shared")]
    inputs = [run("ninja", "-t", "inputs", os.path.relpath(f, build), cwd=build) for f in files]
    return ["self-check.txt" in found.stdout.split() for found in inputs]


def test_an_older_libtorch_is_refused_with_the_command_to_run(tmp_path):
    done = run("meson", "setup", tmp_path / "build", ROOT, libtorch_that_claims(tmp_path, 2, 7, 1))
    assert done.returncode != 0
    assert f"needs libtorch {VERSIONS[0]} or later, but {tmp_path} has 2.7.1" in done.stdout
    assert f'pip install --upgrade "torch>={VERSIONS[0]}"' in done.stdout


@pytest.mark.parametrize("wheel", [False, True])
def test_a_newer_libtorch_is_called_untried_and_must_pass_the_self_check(wheel, tmp_path):
    build = tmp_path / "build"
    options = ["-Dauto_features=disabled", "-Dpython=enabled", f"-Dwheel={wheel}"]
    done = run("meson", "setup", build, ROOT, libtorch_that_claims(tmp_path, 2, 99, 0), *options)
    assert done.returncode == 0, done.stdout
    assert "libtorch 2.99.0 is untried" in done.stdout
    assert f"tested with is {VERSIONS[-1]}" in done.stdout
    assert waits_for_the_self_check(build) == [True] * (1 if wheel else 2)
    recorded = json.loads((build / "runtime/python/batchlift/libtorch.json").read_text())
    assert recorded == {"version": "2.99.0", "tried": False, "newest_tried": VERSIONS[-1]}

    # The build's own step, on a self-check that passes and on one that fails.
    step = run("ninja", "-t", "commands", "-s", "self-check.txt", cwd=build).stdout
    (build / "self-check").symlink_to(BUILD / "self-check")
    assert run(step, shell=True, cwd=build).returncode == 0
    assert "passed with libtorch 2.99.0" in (build / "self-check.txt").read_text()
    (build / "self-check").unlink()
    (build / "self-check").symlink_to(shutil.which("false"))
    assert run(step, shell=True, cwd=build).returncode != 0


def test_an_installed_torch_is_found_and_needs_no_self_check(tmp_path):
    done = run("meson", "setup", tmp_path, ROOT, "-Dauto_features=disabled")
    assert done.returncode == 0, done.stdout
    assert re.search(f"libtorch *: {OWN_VERSION} in ", done.stdout)
    assert "untried" not in done.stdout
    assert waits_for_the_self_check(tmp_path) == [False]


def test_a_missing_jansson_says_what_to_install(tmp_path):
    hidden = {"PKG_CONFIG": shutil.which("false"), "CMAKE": shutil.which("false")}
    done = run("meson", "setup", tmp_path, ROOT, env=os.environ | hidden)
    assert done.returncode != 0
    assert "apt install libjansson-dev" in done.stdout


def test_the_scripts_look_again_for_dependencies_after_an_installation(tmp_path):
    stamp, calls = tmp_path / "env/main/.installed-conda", tmp_path / "calls"
    stamp.parent.mkdir(parents=True)
    script = f"""
        . {ROOT}/scripts/common.sh
        meson() {{ mkdir -p "$3"; touch "$3/build.ninja"; echo >>{calls}; }}
        configure {tmp_path}/build
    """

    def times_configured():
        done = run("bash", "-c", script, env=os.environ | {"BATCHLIFT_ENV": tmp_path / "env"})
        assert done.returncode == 0, done.stdout
        return len(calls.read_text())

    stamp.touch()
    os.utime(stamp, (0, 0))
    assert [times_configured(), times_configured()] == [1, 1]
    os.utime(tmp_path / "build/.configured", (1, 1))
    os.utime(stamp, (2, 2))
    assert [times_configured(), times_configured()] == [2, 2]


def test_the_scripts_say_how_to_get_a_package_manager(tmp_path):
    for tool in ("bash", "dirname", "mkdir", "sed", "grep"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    done = run(ROOT / "scripts/run", env={"PATH": tmp_path, "BATCHLIFT_ENV": tmp_path / "env"})
    assert done.returncode != 0
    assert "need micromamba, mamba or conda" in done.stdout
    assert not (tmp_path / "env/main").exists()
