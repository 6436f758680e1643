"""Loading a build before and after torch, and beside another libtorch than its own."""

import json
import os
import subprocess
import sys

import pytest
import torch
from folders import BUILD, ROOT

OWN_VERSION = torch.__version__.split("+")[0]

OTHER_LIBTORCH = """
#include <map>
#include <string>
namespace caffe2 {
const std::map<std::string, std::string> &GetBuildOptions() {
    static const std::map<std::string, std::string> options = {{"TORCH_VERSION", "2.1.4"}};
    return options;
}
}
"""

THROUGH_CTYPES = f"""
import ctypes

library = ctypes.CDLL("{BUILD}/libbatchlift.so")
library.bl_op.restype = library.bl_seed.restype = ctypes.c_uint64
library.bl_message.restype = ctypes.c_char_p
for value in (library.bl_seed(0), library.bl_op(b"tanh")):
    print(library.bl_message(ctypes.c_uint64(value)).decode() or "fine")
"""


def run(*command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def other_libtorch(tmp_path_factory):
    """Its libraries, as unlike the real ones as can be: they have no symbol but a version."""
    folder = tmp_path_factory.mktemp("libtorch")
    source = folder / "source.cpp"
    libraries = [folder / name for name in ("libtorch_cpu.so", "libtorch_cuda.so")]
    for library, code in zip(libraries, (OTHER_LIBTORCH, ""), strict=True):
        source.write_text(code)
        done = run("c++", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library)
        assert done.returncode == 0, done.stderr
    return [str(library) for library in libraries]


def complaint(libraries):
    return f"built for libtorch {OWN_VERSION}, but the process has loaded 2.1.4 ({libraries[0]})"


@pytest.mark.parametrize(
    "program", ["examples/newton", "coverage/batchlift-coverage", "self-check"]
)
def test_a_program_says_that_it_has_another_libtorch(program, other_libtorch):
    done = run(BUILD / program, LD_PRELOAD=":".join(other_libtorch), LD_BIND_NOW="1")
    assert done.returncode > 0
    assert complaint(other_libtorch) in done.stderr


def test_the_library_loads_after_another_libtorch_and_says_so(other_libtorch):
    code = f"import ctypes\nfor path in {other_libtorch}: ctypes.CDLL(path)"
    done = run(sys.executable, "-c", code + THROUGH_CTYPES)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(complaint(other_libtorch)) == 2


def test_torch_can_be_imported_after_the_library_has_started():
    code = """
import torch, batchlift
print(batchlift.vmap(batchlift.grad(lambda x: x * x.data))(torch.arange(3.0)).tolist())
"""
    done = run(sys.executable, "-c", THROUGH_CTYPES + code)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "fine\nfine\n[0.0, 1.0, 2.0]\n"


def import_as_if(folder, **built):
    """Imports the module with other facts about the libtorch that it was built for."""
    package = folder / "batchlift"
    package.mkdir()
    for path in (BUILD / "runtime/python/batchlift").glob("*.*"):
        if path.name == "libtorch.json":
            (package / path.name).write_text(json.dumps(json.loads(path.read_text()) | built))
        else:
            (package / path.name).symlink_to(path)
    code = "import batchlift; print(batchlift.__file__)"
    return run(sys.executable, "-c", code, PYTHONPATH=folder, LD_LIBRARY_PATH=BUILD)


def test_the_module_refuses_another_torch(tmp_path):
    done = import_as_if(tmp_path, version="2.1.4")
    assert done.returncode == 1
    assert f"built for torch 2.1.4, but torch {torch.__version__} is installed" in done.stderr
    assert "pip install --force-reinstall" in done.stderr


def test_the_module_says_that_its_torch_is_untried(tmp_path):
    done = import_as_if(tmp_path, tried=False, newest_tried="2.1")
    assert done.stdout.startswith(str(tmp_path)), done.stderr
    assert f"Batchlift is untried with torch {OWN_VERSION}" in done.stderr


def test_pip_is_never_asked_for_torch():
    lines = (ROOT / "pyproject.toml").read_text().splitlines()
    requirements = [line for line in lines if line.startswith(("requires =", "dependencies ="))]
    assert len(requirements) == 2
    assert "torch" not in "".join(requirements)
