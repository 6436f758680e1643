! Function values: Fortran's procedures, libtorch's ops and saved models.
module batchlift_functions
    use batchlift_values
    implicit none

    abstract interface
        type(bl_value) function bl_callback(args)
            import
            type(bl_value), intent(in) :: args(:)
        end function
    end interface

    type :: held_callback
        procedure(bl_callback), pointer, nopass :: run
    end type
contains
    recursive type(handle) function run_callback(args, context) bind(c, name="")
        type(handle), value :: args
        type(c_ptr), value :: context
        type(held_callback), pointer :: held
        type(bl_value), allocatable :: items(:)
        type(bl_value) :: outcome
        integer :: i
        call c_f_pointer(context, held)
        allocate (items(c_len(args)))
        do i = 1, size(items)
            items(i)%c = c_at(args, int(i - 1, c_size_t))
        end do
        outcome = held%run(items)
        run_callback = outcome%c
    end function

    subroutine release_callback(context) bind(c, name="")
        type(c_ptr), value :: context
        type(held_callback), pointer :: held
        call c_f_pointer(context, held)
        deallocate (held)
    end subroutine

    type(bl_value) function bl_fn(callback)
        procedure(bl_callback) :: callback
        type(held_callback), pointer :: held
        allocate (held)
        held%run => callback
        bl_fn%c = c_closure(c_funloc(run_callback), c_loc(held), c_funloc(release_callback))
    end function

    recursive type(bl_value) function bl_apply(f, args)
        type(bl_value), intent(in) :: f, args
        bl_apply%c = c_apply(f%c, args%c)
    end function

    ! Each argument is a value, a number, a logical or a string. One that is skipped is left to its
    ! default.
    recursive type(bl_value) function bl_call(f, a1, a2, a3, a4, a5, a6, a7, a8)
        type(bl_value), intent(in) :: f
        class(*), intent(in), optional :: a1, a2, a3, a4, a5, a6, a7, a8
        type(bl_value) :: args(8)
        integer :: count
        args = [given(a1), given(a2), given(a3), given(a4), given(a5), given(a6), given(a7), given(a8)]
        count = findloc([present(a1), present(a2), present(a3), present(a4), present(a5), &
                         present(a6), present(a7), present(a8)], .true., dim=1, back=.true.)
        bl_call = bl_apply(f, bl_tuple(args(:count)))
    end function

    type(bl_value) function given(argument)
        class(*), intent(in), optional :: argument
        given%c = handle()
        if (present(argument)) given = to_value(argument)
    end function

    type(bl_value) function bl_op(name)
        character(*), intent(in) :: name
        bl_op%c = c_op(trim(name)//c_null_char)
    end function

    recursive type(bl_value) function bl_tree_map(f, trees)
        type(bl_value), intent(in) :: f, trees(:)
        type(bl_value) :: all_trees
        all_trees = bl_tuple(trees)
        bl_tree_map%c = c_tree_map(f%c, all_trees%c)
    end function

    type(bl_value) function bl_load_model(path)
        character(*), intent(in) :: path
        bl_load_model%c = c_load_model(trim(path)//c_null_char)
    end function

    type(bl_value) function bl_load_exported_model(path)
        character(*), intent(in) :: path
        bl_load_exported_model%c = c_load_exported_model(trim(path)//c_null_char)
    end function
end module
