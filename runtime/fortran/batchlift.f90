! Batchlift for Fortran: see docs/fortran.md. The other modules are its parts, and are not installed.
module batchlift
    use batchlift_arrays
    use batchlift_intrinsics
    use batchlift_operators
    use batchlift_transforms
    implicit none
    private

    public :: bl_scope, bl_enter, bl_leave, bl_carry, bl_keep, bl_drop
    public :: bl_error, bl_failed, bl_message, bl_require
    public :: bl_value, bl_none, bl_dtype, bl_tuple, bl_dict
    public :: bl_len, bl_at, bl_key_at, bl_get, bl_as_int, bl_as_float, bl_as_string, bl_repr
    public :: bl_tensor, bl_tensor_over, bl_read, bl_point_at, bl_shape
    public :: bl_callback, bl_fn, bl_op, bl_call, bl_apply, bl_tree_map
    public :: bl_load_model, bl_load_exported_model
    public :: operator(+), operator(-), operator(*), operator(/), operator(**)
    public :: abs, sqrt, exp, log, sin, cos, tanh, sum, matmul
    public :: bl_vmap, bl_last, bl_shared
    public :: bl_randomness_error, bl_randomness_same, bl_randomness_different
    public :: bl_grad, bl_grad_and_value, bl_vjp, bl_jvp, bl_hvp, bl_jacrev, bl_jacfwd, bl_hessian
    public :: bl_compile, bl_stop_gradient
end module
