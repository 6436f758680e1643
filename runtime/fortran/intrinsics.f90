! Some of Fortran's intrinsic functions, on tensors.
module batchlift_intrinsics
    use batchlift_functions
    use batchlift_transforms, only: from_0
    implicit none

    interface abs
        module procedure abs_of
    end interface
    interface sqrt
        module procedure sqrt_of
    end interface
    interface exp
        module procedure exp_of
    end interface
    interface log
        module procedure log_of
    end interface
    interface sin
        module procedure sin_of
    end interface
    interface cos
        module procedure cos_of
    end interface
    interface tanh
        module procedure tanh_of
    end interface
    interface sum
        module procedure sum_of
    end interface
    interface matmul
        module procedure matmul_of
    end interface
contains
    type(bl_value) function abs_of(a)
        type(bl_value), intent(in) :: a
        abs_of = bl_call(bl_op("abs"), a)
    end function

    type(bl_value) function sqrt_of(a)
        type(bl_value), intent(in) :: a
        sqrt_of = bl_call(bl_op("sqrt"), a)
    end function

    type(bl_value) function exp_of(a)
        type(bl_value), intent(in) :: a
        exp_of = bl_call(bl_op("exp"), a)
    end function

    type(bl_value) function log_of(a)
        type(bl_value), intent(in) :: a
        log_of = bl_call(bl_op("log"), a)
    end function

    type(bl_value) function sin_of(a)
        type(bl_value), intent(in) :: a
        sin_of = bl_call(bl_op("sin"), a)
    end function

    type(bl_value) function cos_of(a)
        type(bl_value), intent(in) :: a
        cos_of = bl_call(bl_op("cos"), a)
    end function

    type(bl_value) function tanh_of(a)
        type(bl_value), intent(in) :: a
        tanh_of = bl_call(bl_op("tanh"), a)
    end function

    type(bl_value) function sum_of(array, dim)
        type(bl_value), intent(in) :: array
        integer, intent(in), optional :: dim
        if (present(dim)) then
            sum_of = bl_call(bl_op("sum.dim_IntList"), array, from_0(dim))
        else
            sum_of = bl_call(bl_op("sum"), array)
        end if
    end function

    type(bl_value) function matmul_of(a, b)
        type(bl_value), intent(in) :: a, b
        matmul_of = bl_call(bl_op("matmul"), a, b)
    end function
end module
