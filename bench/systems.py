"""Who is compared, and on what."""

from dataclasses import dataclass, field

from models import LOSSES

WORKLOADS = tuple(LOSSES)
TASKS = ("per-example", "clipped-sum", "input-hessian", "batch-grad")
ROWS = [(w, t) for w in WORKLOADS for t in TASKS if t != "input-hessian" or w == "tiny"]

Forms = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Peer:
    script: str
    # The ways to write each task. Each runs in a process of its own, and the fastest counts.
    forms: Forms
    environment: str = "main"
    variables: dict[str, str] = field(default_factory=dict)

    def forms_on(self, device: str, task: str) -> tuple[str, ...]:
        forms = self.forms.get(task, ())
        if device == "cpu":
            return forms
        if self.variables == KEEP_MEMORY:  # which is about the host's
            return ()
        return (*forms, *(f.replace("compiled", "graphed") for f in forms if "compiled" in f))


FUNCTIONAL_FORMS: Forms = {
    "per-example": ("direct",),
    "clipped-sum": ("direct", "two-pass"),
    "input-hessian": ("direct", "reverse"),
}
COMPILED_FORMS: Forms = {
    "per-example": ("compiled direct",),
    "clipped-sum": ("compiled direct", "compiled two-pass"),
    "input-hessian": ("compiled reverse",),  # forward over reverse does not compile
}
# Without these, glibc returns large buffers to the kernel, and each call faults them in again.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
# All compute in true float32, and JAX leaves room for the other processes.
ON_A_GPU = {
    "NVIDIA_TF32_OVERRIDE": "0",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
OPACUS_FORMS = ("hooks", "expanded-weights")

OURS = ("eager", "compiled")
PEERS = {
    "torch.func": Peer("peer_torch.py", FUNCTIONAL_FORMS),
    "torch.func-keep": Peer("peer_torch.py", FUNCTIONAL_FORMS, variables=KEEP_MEMORY),
    "torch.compile": Peer("peer_torch.py", COMPILED_FORMS),
    "jax.jit": Peer("peer_jax.py", FUNCTIONAL_FORMS, "jax"),
    "opacus": Peer(
        "peer_opacus.py", {"per-example": OPACUS_FORMS, "clipped-sum": OPACUS_FORMS}, "opacus"
    ),
    "opacus-ghost": Peer("peer_opacus.py", {"clipped-sum": ("ghost",)}, "opacus"),
    "torch": Peer("peer_torch.py", {"batch-grad": ("direct",)}),
}
SYSTEMS = (*OURS, *PEERS)
