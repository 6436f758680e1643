"""vmap and composable derivatives, with the interface of torch.func."""

# These rearrange a module's tensors in plain Python, so they serve as they are.
from torch.func import functional_call, replace_all_batch_norm_modules_, stack_module_state

# This one goes first: it checks that the extension can be loaded.
from . import _libtorch  # noqa: F401  # isort: skip
from . import _host
from ._collectives import (
    all_gather,
    all_to_all,
    axis_broadcast,
    axis_index,
    axis_max,
    axis_mean,
    axis_permute,
    axis_size,
    axis_sum,
    reduce_scatter,
)
from ._compile import compile
from ._control import cond, scan, switch, while_loop
from ._elementwise import cbrt, count_leading_zeros, popcount, reduce_precision
from ._export import export_onnx
from ._extras import check, register_batching_rule, report
from ._native import Error, Ragged
from ._native import version as __version__
from ._ragged import ragged
from ._settings import empty_pool, set_fallback, set_pool_limit, set_use_blas
from ._statistics import (
    clipped_grad,
    grad_dots,
    grad_gram,
    grad_norms,
    grad_projections,
    grad_squares,
)
from ._transforms import (
    grad,
    grad_and_value,
    hessian,
    hvp,
    jacfwd,
    jacrev,
    jvp,
    stop_gradient,
    vjp,
    vmap,
)

__all__ = [
    "Error",
    "Ragged",
    "__version__",
    "all_gather",
    "all_to_all",
    "axis_broadcast",
    "axis_index",
    "axis_max",
    "axis_mean",
    "axis_permute",
    "axis_size",
    "axis_sum",
    "cbrt",
    "check",
    "clipped_grad",
    "compile",
    "cond",
    "count_leading_zeros",
    "empty_pool",
    "export_onnx",
    "functional_call",
    "grad",
    "grad_and_value",
    "grad_dots",
    "grad_gram",
    "grad_norms",
    "grad_projections",
    "grad_squares",
    "hessian",
    "hvp",
    "jacfwd",
    "jacrev",
    "jvp",
    "popcount",
    "ragged",
    "reduce_precision",
    "reduce_scatter",
    "register_batching_rule",
    "replace_all_batch_norm_modules_",
    "report",
    "scan",
    "set_fallback",
    "set_pool_limit",
    "set_use_blas",
    "stack_module_state",
    "stop_gradient",
    "switch",
    "vjp",
    "vmap",
    "while_loop",
]

_host.install()
