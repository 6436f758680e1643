! Values, scopes and errors. Positions count from 1.
module batchlift_values
    use batchlift_c_api
    use, intrinsic :: iso_fortran_env, only: error_unit, int32, int64, real32, real64
    implicit none

    type :: bl_value
        type(handle) :: c
    end type

    type :: bl_scope
        type(handle) :: c
    end type

    ! A number, a logical or a string as a value. A value stays as it is.
    interface bl_value
        module procedure to_value
    end interface
contains
    type(bl_value) function to_value(given)
        class(*), intent(in) :: given
        select type (given)
        type is (bl_value)
            to_value = given
        type is (integer(int32))
            to_value%c = c_integer(int(given, c_int64_t))
        type is (integer(int64))
            to_value%c = c_integer(given)
        type is (real(real32))
            to_value%c = c_real(real(given, c_double))
        type is (real(real64))
            to_value%c = c_real(given)
        type is (complex(real32))
            to_value%c = c_complex_number(real(given, c_double), real(aimag(given), c_double))
        type is (complex(real64))
            to_value%c = c_complex_number(real(given), aimag(given))
        type is (logical)
            to_value%c = c_logical(logical(given, c_bool))
        type is (character(*))
            to_value%c = c_string(given//c_null_char)
        class default
            to_value = bl_error("an argument is no bl_value, string, logical, or number of 4 or 8 bytes")
        end select
    end function

    function from_c_string(pointer) result(text)
        type(c_ptr), intent(in) :: pointer
        character(:), allocatable :: text
        character(kind=c_char), pointer :: characters(:)
        call c_f_pointer(pointer, characters, [c_strlen(pointer)])
        allocate (character(size(characters)) :: text)
        text = transfer(characters, text)
    end function

    ! Scopes -----------------------------------------------------------------------------------------

    type(bl_scope) function bl_enter()
        bl_enter%c = c_enter()
    end function

    ! Gives `result`, which is none by default, or the first failure that was noted in the scope.
    type(bl_value) function bl_leave(scope, result)
        type(bl_scope), intent(in) :: scope
        type(bl_value), intent(in), optional :: result
        bl_leave = bl_none()
        if (present(result)) bl_leave = result
        bl_leave%c = c_leave(scope%c, bl_leave%c)
    end function

    type(bl_value) function bl_carry(scope, state)
        type(bl_scope), intent(in) :: scope
        type(bl_value), intent(in) :: state
        bl_carry%c = c_carry(scope%c, state%c)
    end function

    type(bl_value) function bl_keep(value)
        type(bl_value), intent(in) :: value
        bl_keep%c = c_keep(value%c)
    end function

    subroutine bl_drop(value)
        type(bl_value), intent(in) :: value
        call c_drop(value%c)
    end subroutine

    ! Errors -----------------------------------------------------------------------------------------

    type(bl_value) function bl_error(message)
        character(*), intent(in) :: message
        bl_error%c = c_error(message//c_null_char)
    end function

    logical function bl_failed(value)
        type(bl_value), intent(in) :: value
        bl_failed = c_kind_of(value%c) == kind_error
    end function

    function bl_message(value) result(text)
        type(bl_value), intent(in) :: value
        character(:), allocatable :: text
        text = from_c_string(c_message(value%c))
    end function

    ! Reports an outcome as Fortran's own statements do: without `stat`, an error stops the program.
    subroutine bl_require(value, stat, errmsg)
        type(bl_value), intent(in) :: value
        integer, intent(out), optional :: stat
        character(*), intent(inout), optional :: errmsg
        if (present(stat)) stat = merge(1, 0, bl_failed(value))
        if (.not. bl_failed(value)) return
        if (present(errmsg)) errmsg = bl_message(value)
        if (present(stat)) return
        write (error_unit, "(a)") bl_message(value)
        flush (error_unit)
        error stop 1
    end subroutine

    ! Making values ----------------------------------------------------------------------------------

    type(bl_value) function bl_none()
        bl_none%c = c_none()
    end function

    type(bl_value) function bl_dtype(name)
        character(*), intent(in) :: name
        bl_dtype%c = c_dtype(trim(name)//c_null_char)
    end function

    type(bl_value) function bl_tuple(items)
        type(bl_value), intent(in) :: items(:)
        integer :: i
        bl_tuple%c = c_tuple(size(items, kind=c_size_t), [(items(i)%c, i=1, size(items))])
    end function

    ! The keys' trailing blanks do not count.
    type(bl_value) function bl_dict(keys, items)
        character(*), intent(in) :: keys(:)
        type(bl_value), intent(in) :: items(:)
        type(c_ptr) :: texts(size(keys))
        integer :: i
        do i = 1, size(keys)
            texts(i) = c_as_string(c_string(trim(keys(i))//c_null_char))
        end do
        if (size(keys) == size(items)) then
            bl_dict%c = c_dict(size(items, kind=c_size_t), texts, [(items(i)%c, i=1, size(items))])
        else
            bl_dict = bl_error("bl_dict: the keys and the items differ in number")
        end if
    end function

    ! Reading values ---------------------------------------------------------------------------------

    integer function bl_len(container)
        type(bl_value), intent(in) :: container
        bl_len = int(c_len(container%c))
    end function

    ! `container`, or an error if it has no item at `position`.
    type(handle) function with_item(container, position)
        type(bl_value), intent(in) :: container
        integer, intent(in) :: position
        character(100) :: text
        integer :: count
        with_item = container%c
        if (all(c_kind_of(container%c) /= [kind_tuple, kind_dict])) return
        count = bl_len(container)
        if (position >= 1 .and. position <= count) return
        write (text, "(a, i0, a, i0)") "there is no item ", position, ": they count from 1 to ", count
        with_item = c_error(trim(text)//c_null_char)
    end function

    type(bl_value) function bl_at(container, position)
        type(bl_value), intent(in) :: container
        integer, intent(in) :: position
        bl_at%c = c_at(with_item(container, position), int(position - 1, c_size_t))
    end function

    type(bl_value) function bl_key_at(dict, position)
        type(bl_value), intent(in) :: dict
        integer, intent(in) :: position
        bl_key_at%c = c_key_at(with_item(dict, position), int(position - 1, c_size_t))
    end function

    type(bl_value) function bl_get(dict, key)
        type(bl_value), intent(in) :: dict
        character(*), intent(in) :: key
        bl_get%c = c_get(dict%c, trim(key)//c_null_char)
    end function

    integer(int64) function bl_as_int(value)
        type(bl_value), intent(in) :: value
        bl_as_int = c_as_int(value%c)
    end function

    real(real64) function bl_as_float(value)
        type(bl_value), intent(in) :: value
        bl_as_float = c_as_float(value%c)
    end function

    function bl_as_string(value) result(text)
        type(bl_value), intent(in) :: value
        character(:), allocatable :: text
        text = from_c_string(c_as_string(value%c))
    end function

    function bl_repr(value) result(text)
        type(bl_value), intent(in) :: value
        character(:), allocatable :: text
        text = from_c_string(c_as_string(c_repr(value%c)))
    end function
end module
