"""Makes the device "cuda" work: the real GPU, or the stand-in if the build has one.

Import it before torch, which looks for its devices only once.
"""

import contextlib
import ctypes
import shutil
import sys

STANDIN = shutil.which("libbatchlift-standin.so")
assert not STANDIN or "torch" not in sys.modules, "the stand-in must be loaded before torch"
_standin = STANDIN and ctypes.CDLL(STANDIN)

import torch  # noqa: E402

if STANDIN:
    torch.cuda._lazy_init = lambda: None
elif not torch.backends.cuda.is_built():
    sys.exit("this torch has no CUDA, and the stand-in is not built; use scripts/standin")
torch.backends.cudnn.allow_tf32 = False


def name():
    return "the stand-in" if STANDIN else torch.cuda.get_device_name()


def rng_state():
    return torch.get_rng_state() if STANDIN else torch.cuda.get_rng_state()


@contextlib.contextmanager
def no_waiting():
    """Fails if the host reads from the device meanwhile."""
    if STANDIN:
        before = _standin.standin_reads()
        yield
        assert _standin.standin_reads() == before, "the host has read from the device"
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def no_device_assertion():
    """Fails if an assertion is left to the device meanwhile; on a real one, if that has failed."""
    before = STANDIN and _standin.standin_assertions()
    yield
    assert before == (STANDIN and _standin.standin_assertions())
    assert torch.ones(1, device="cuda").item() == 1


@contextlib.contextmanager
def autocast():
    """torch.autocast turns itself off unless torch was built with CUDA."""
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.clear_autocast_cache()
