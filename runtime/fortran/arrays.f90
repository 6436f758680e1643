! Arrays to and from tensors. An array a(i, j) is the tensor whose element [i - 1, j - 1] it is, so
! shapes read alike on both sides. descriptors.c does the work.
module batchlift_arrays
    use batchlift_values
    implicit none

    interface
        type(handle) function c_from_array(array, shares) bind(c, name="bl_fortran_from_array_")
            import
            type(*), intent(in), target :: array(..)
            logical(c_bool), value :: shares
        end function
        type(handle) function c_to_array(tensor, array) bind(c, name="bl_fortran_to_array_")
            import
            type(handle), value :: tensor
            type(*), intent(inout) :: array(..)
        end function
        type(handle) function c_point_real32(tensor, array) bind(c, name="bl_fortran_point_real32_")
            import
            type(handle), value :: tensor
            real(c_float), pointer, intent(inout) :: array(..)
        end function
        type(handle) function c_point_real64(tensor, array) bind(c, name="bl_fortran_point_real64_")
            import
            type(handle), value :: tensor
            real(c_double), pointer, intent(inout) :: array(..)
        end function
        type(handle) function c_point_int32(tensor, array) bind(c, name="bl_fortran_point_int32_")
            import
            type(handle), value :: tensor
            integer(c_int32_t), pointer, intent(inout) :: array(..)
        end function
        type(handle) function c_point_int64(tensor, array) bind(c, name="bl_fortran_point_int64_")
            import
            type(handle), value :: tensor
            integer(c_int64_t), pointer, intent(inout) :: array(..)
        end function
    end interface

    ! Points a Fortran pointer at a tensor's own elements, for as long as the tensor lasts.
    interface bl_point_at
        module procedure point_real32, point_real64, point_int32, point_int64
    end interface
contains
    ! A copy of an array, or of a scalar.
    type(bl_value) function bl_tensor(array)
        type(*), intent(in), target :: array(..)
        bl_tensor%c = c_from_array(array, .false._c_bool)
    end function

    ! The array itself, which must have the target attribute and outlive the tensor and its views.
    type(bl_value) function bl_tensor_over(array)
        type(*), intent(inout), target :: array(..)
        bl_tensor_over%c = c_from_array(array, .true._c_bool)
    end function

    ! Copies a tensor to an array of the same shape, converting its elements.
    subroutine bl_read(tensor, array, stat, errmsg)
        type(bl_value), intent(in) :: tensor
        type(*), intent(inout) :: array(..)
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(bl_value) :: outcome
        outcome%c = c_to_array(tensor%c, array)
        call bl_require(outcome, stat, errmsg)
    end subroutine

    subroutine point_real32(tensor, array, stat, errmsg)
        type(bl_value), intent(in) :: tensor
        real(c_float), pointer, intent(inout) :: array(..)
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(bl_value) :: outcome
        outcome%c = c_point_real32(tensor%c, array)
        call bl_require(outcome, stat, errmsg)
    end subroutine

    subroutine point_real64(tensor, array, stat, errmsg)
        type(bl_value), intent(in) :: tensor
        real(c_double), pointer, intent(inout) :: array(..)
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(bl_value) :: outcome
        outcome%c = c_point_real64(tensor%c, array)
        call bl_require(outcome, stat, errmsg)
    end subroutine

    subroutine point_int32(tensor, array, stat, errmsg)
        type(bl_value), intent(in) :: tensor
        integer(c_int32_t), pointer, intent(inout) :: array(..)
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(bl_value) :: outcome
        outcome%c = c_point_int32(tensor%c, array)
        call bl_require(outcome, stat, errmsg)
    end subroutine

    subroutine point_int64(tensor, array, stat, errmsg)
        type(bl_value), intent(in) :: tensor
        integer(c_int64_t), pointer, intent(inout) :: array(..)
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        type(bl_value) :: outcome
        outcome%c = c_point_int64(tensor%c, array)
        call bl_require(outcome, stat, errmsg)
    end subroutine

    ! Empty on failure.
    function bl_shape(tensor) result(extents)
        type(bl_value), intent(in) :: tensor
        integer(int64), allocatable :: extents(:)
        type(bl_value) :: sizes
        integer :: i
        sizes%c = c_shape(tensor%c)
        extents = [(bl_as_int(bl_at(sizes, i)), i=1, bl_len(sizes))]
    end function
end module
