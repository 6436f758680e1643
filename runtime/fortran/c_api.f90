! The C functions that the module calls. Each c_name is the headers' bl_name.
module batchlift_c_api
    use, intrinsic :: iso_c_binding
    implicit none

    ! A bl_value or a bl_scope. All bits zero is BL_DEFAULT.
    type, bind(c) :: handle
        integer(c_int64_t) :: bits = 0
    end type

    ! From bl_kind.
    integer(c_int), parameter :: kind_error = 0, kind_tuple = 9, kind_dict = 10

    abstract interface
        type(handle) function transform(f, options) bind(c)
            import
            type(handle), value :: f
            type(c_ptr), value :: options
        end function
    end interface
    procedure(transform), bind(c, name="bl_vmap_with") :: c_vmap
    procedure(transform), bind(c, name="bl_grad_with") :: c_grad
    procedure(transform), bind(c, name="bl_grad_and_value_with") :: c_grad_and_value
    procedure(transform), bind(c, name="bl_vjp_with") :: c_vjp
    procedure(transform), bind(c, name="bl_jvp_with") :: c_jvp
    procedure(transform), bind(c, name="bl_hvp_with") :: c_hvp
    procedure(transform), bind(c, name="bl_jacrev_with") :: c_jacrev
    procedure(transform), bind(c, name="bl_jacfwd_with") :: c_jacfwd
    procedure(transform), bind(c, name="bl_hessian_with") :: c_hessian
    procedure(transform), bind(c, name="bl_compile_with") :: c_compile

    interface
        type(handle) function c_enter() bind(c, name="bl_enter")
            import
        end function
        type(handle) function c_leave(scope, result) bind(c, name="bl_leave")
            import
            type(handle), value :: scope, result
        end function
        type(handle) function c_carry(scope, state) bind(c, name="bl_carry")
            import
            type(handle), value :: scope, state
        end function
        type(handle) function c_keep(held) bind(c, name="bl_keep")
            import
            type(handle), value :: held
        end function
        subroutine c_drop(held) bind(c, name="bl_drop")
            import
            type(handle), value :: held
        end subroutine
        type(handle) function c_none() bind(c, name="bl_none")
            import
        end function
        type(handle) function c_logical(truth) bind(c, name="bl_bool")
            import
            logical(c_bool), value :: truth
        end function
        type(handle) function c_integer(number) bind(c, name="bl_int")
            import
            integer(c_int64_t), value :: number
        end function
        type(handle) function c_real(number) bind(c, name="bl_float")
            import
            real(c_double), value :: number
        end function
        type(handle) function c_complex_number(re, im) bind(c, name="bl_complex_number")
            import
            real(c_double), value :: re, im
        end function
        type(handle) function c_string(text) bind(c, name="bl_string")
            import
            character(kind=c_char), intent(in) :: text(*)
        end function
        type(handle) function c_error(text) bind(c, name="bl_error")
            import
            character(kind=c_char), intent(in) :: text(*)
        end function
        type(handle) function c_dtype(text) bind(c, name="bl_dtype")
            import
            character(kind=c_char), intent(in) :: text(*)
        end function
        type(handle) function c_tuple(count, items) bind(c, name="bl_tuple")
            import
            integer(c_size_t), value :: count
            type(handle), intent(in) :: items(*)
        end function
        type(handle) function c_dict(count, keys, items) bind(c, name="bl_dict")
            import
            integer(c_size_t), value :: count
            type(c_ptr), intent(in) :: keys(*)
            type(handle), intent(in) :: items(*)
        end function
        integer(c_int) function c_kind_of(given) bind(c, name="bl_kind_of")
            import
            type(handle), value :: given
        end function
        type(c_ptr) function c_message(given) bind(c, name="bl_message")
            import
            type(handle), value :: given
        end function
        type(c_ptr) function c_as_string(given) bind(c, name="bl_as_string")
            import
            type(handle), value :: given
        end function
        integer(c_int64_t) function c_as_int(given) bind(c, name="bl_as_int")
            import
            type(handle), value :: given
        end function
        real(c_double) function c_as_float(given) bind(c, name="bl_as_float")
            import
            type(handle), value :: given
        end function
        type(handle) function c_repr(given) bind(c, name="bl_repr")
            import
            type(handle), value :: given
        end function
        integer(c_size_t) function c_len(container) bind(c, name="bl_len")
            import
            type(handle), value :: container
        end function
        type(handle) function c_at(container, position) bind(c, name="bl_at")
            import
            type(handle), value :: container
            integer(c_size_t), value :: position
        end function
        type(handle) function c_key_at(container, position) bind(c, name="bl_key_at")
            import
            type(handle), value :: container
            integer(c_size_t), value :: position
        end function
        type(handle) function c_get(container, key) bind(c, name="bl_get")
            import
            type(handle), value :: container
            character(kind=c_char), intent(in) :: key(*)
        end function
        type(handle) function c_shape(tensor) bind(c, name="bl_shape")
            import
            type(handle), value :: tensor
        end function
        type(handle) function c_op(text) bind(c, name="bl_op")
            import
            character(kind=c_char), intent(in) :: text(*)
        end function
        type(handle) function c_apply(f, args) bind(c, name="bl_apply")
            import
            type(handle), value :: f, args
        end function
        type(handle) function c_closure(callback, context, release) bind(c, name="bl_closure")
            import
            type(c_funptr), value :: callback
            type(c_ptr), value :: context
            type(c_funptr), value :: release
        end function
        type(handle) function c_tree_map(f, trees) bind(c, name="bl_tree_map")
            import
            type(handle), value :: f, trees
        end function
        type(handle) function c_stop_gradient(tree) bind(c, name="bl_stop_gradient")
            import
            type(handle), value :: tree
        end function
        type(handle) function c_load_model(path) bind(c, name="bl_load_model")
            import
            character(kind=c_char), intent(in) :: path(*)
        end function
        type(handle) function c_load_exported_model(path) bind(c, name="bl_load_exported_model")
            import
            character(kind=c_char), intent(in) :: path(*)
        end function
        integer(c_size_t) function c_strlen(text) bind(c, name="strlen")
            import
            type(c_ptr), value :: text
        end function
    end interface
end module
