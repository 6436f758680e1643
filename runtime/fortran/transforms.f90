! The transforms. Dims and arguments count from 1, and a batch is the last dim by default.
module batchlift_transforms
    use batchlift_values
    implicit none

    ! In in_dims and out_dims: the last dim, and none for what all examples share.
    integer, parameter :: bl_last = -1, bl_shared = -huge(0)

    integer, parameter :: bl_randomness_error = 0, bl_randomness_same = 1, bl_randomness_different = 2

    ! The first members of the C structs, which may stop anywhere since they carry their size.
    type, bind(c) :: vmap_options
        integer(c_size_t) :: size = 0
        type(handle) :: in_dims, out_dims
        integer(c_int64_t) :: chunk_size = 0
        integer(c_int) :: randomness = 0, fallback = 0
    end type

    ! With a chunk_size of 0 it also serves as bl_grad_options.
    type, bind(c) :: jacobian_options
        integer(c_size_t) :: size = 0
        type(handle) :: argnums
        logical(c_bool) :: has_aux = .false.
        integer(c_int64_t) :: chunk_size = 0
    end type
contains
    type(bl_value) function from_0(position)
        integer, intent(in) :: position
        if (position == bl_shared) then
            from_0 = bl_none()
        else if (position == 0) then
            from_0 = bl_error("in Fortran, dims and arguments count from 1; bl_shared means no dim")
        else
            from_0 = to_value(merge(position - 1, position, position > 0))
        end if
    end function

    ! An option that is one integer, or an array with one for each argument or result.
    type(handle) function positions(given, default)
        integer, intent(in), optional :: given(..)
        integer, intent(in) :: default
        type(bl_value) :: option
        integer :: i
        option = from_0(default)
        if (present(given)) then
            select rank (given)
            rank (0)
                option = from_0(given)
            rank (1)
                option = bl_tuple([(from_0(given(i)), i=1, size(given))])
            rank default
                option = bl_error("an option must be an integer or an array of rank 1")
            end select
        end if
        positions = option%c
    end function

    type(bl_value) function bl_vmap(f, in_dims, out_dims, chunk_size, randomness)
        type(bl_value), intent(in) :: f
        integer, intent(in), optional :: in_dims(..), out_dims(..), chunk_size, randomness
        type(vmap_options), target :: options
        options%size = c_sizeof(options)
        options%in_dims = positions(in_dims, bl_last)
        options%out_dims = positions(out_dims, bl_last)
        if (present(chunk_size)) options%chunk_size = chunk_size
        if (present(randomness)) options%randomness = randomness
        bl_vmap%c = c_vmap(f%c, c_loc(options))
    end function

    type(bl_value) function derivative(make, f, argnums, has_aux, chunk_size)
        procedure(transform) :: make
        type(bl_value), intent(in) :: f
        integer, intent(in), optional :: argnums(..), chunk_size
        logical, intent(in), optional :: has_aux
        type(jacobian_options), target :: options
        options%size = c_sizeof(options)
        options%argnums = positions(argnums, 1)
        if (present(has_aux)) options%has_aux = has_aux
        if (present(chunk_size)) options%chunk_size = chunk_size
        derivative%c = make(f%c, c_loc(options))
    end function

    type(bl_value) function bl_grad(f, argnums, has_aux)
        type(bl_value), intent(in) :: f
        integer, intent(in), optional :: argnums(..)
        logical, intent(in), optional :: has_aux
        bl_grad = derivative(c_grad, f, argnums, has_aux)
    end function

    type(bl_value) function bl_grad_and_value(f, argnums, has_aux)
        type(bl_value), intent(in) :: f
        integer, intent(in), optional :: argnums(..)
        logical, intent(in), optional :: has_aux
        bl_grad_and_value = derivative(c_grad_and_value, f, argnums, has_aux)
    end function

    type(bl_value) function bl_vjp(f, argnums, has_aux)
        type(bl_value), intent(in) :: f
        integer, intent(in), optional :: argnums(..)
        logical, intent(in), optional :: has_aux
        bl_vjp = derivative(c_vjp, f, argnums, has_aux)
    end function

    type(bl_value) function bl_jvp(f, argnums, has_aux)
        type(bl_value), intent(in) :: f
        integer, intent(in), optional :: argnums(..)
        logical, intent(in), optional :: has_aux
        bl_jvp = derivative(c_jvp, f, argnums, has_aux)
    end function

    type(bl_value) function bl_hvp(f, argnums, has_aux)
        type(bl_value), intent(in) :: f
        integer, intent(in), optional :: argnums(..)
        logical, intent(in), optional :: has_aux
        bl_hvp = derivative(c_hvp, f, argnums, has_aux)
    end function

    type(bl_value) function bl_jacrev(f, argnums, has_aux, chunk_size)
        type(bl_value), intent(in) :: f
        integer, intent(in), optional :: argnums(..), chunk_size
        logical, intent(in), optional :: has_aux
        bl_jacrev = derivative(c_jacrev, f, argnums, has_aux, chunk_size)
    end function

    type(bl_value) function bl_jacfwd(f, argnums, has_aux, chunk_size)
        type(bl_value), intent(in) :: f
        integer, intent(in), optional :: argnums(..), chunk_size
        logical, intent(in), optional :: has_aux
        bl_jacfwd = derivative(c_jacfwd, f, argnums, has_aux, chunk_size)
    end function

    type(bl_value) function bl_hessian(f, argnums, has_aux, chunk_size)
        type(bl_value), intent(in) :: f
        integer, intent(in), optional :: argnums(..), chunk_size
        logical, intent(in), optional :: has_aux
        bl_hessian = derivative(c_hessian, f, argnums, has_aux, chunk_size)
    end function

    type(bl_value) function bl_compile(f)
        type(bl_value), intent(in) :: f
        bl_compile%c = c_compile(f%c, c_null_ptr)
    end function

    type(bl_value) function bl_stop_gradient(tree)
        type(bl_value), intent(in) :: tree
        bl_stop_gradient%c = c_stop_gradient(tree%c)
    end function
end module
