! The Fortran module, against Fortran's own arithmetic. It takes the folder of the test models.
module checks
    use batchlift
    use, intrinsic :: iso_c_binding, only: c_bool
    use, intrinsic :: iso_fortran_env, only: int8, int64, real32, real64
    implicit none
contains
    subroutine check(holds, what)
        logical, intent(in) :: holds
        character(*), intent(in) :: what
        if (.not. holds) error stop "failed: "//what
    end subroutine

    subroutine check_error(value, text)
        type(bl_value), intent(in) :: value
        character(*), intent(in) :: text
        call check(index(bl_message(value), text) > 0, text//", in "//bl_repr(value))
    end subroutine

    subroutine check_near(tensor, expected, what)
        type(bl_value), intent(in) :: tensor
        real(real64), intent(in) :: expected(..)
        character(*), intent(in) :: what
        call bl_require(tensor)
        call check(all(bl_shape(tensor) == shape(expected)), what//": the shape")
        call check(bl_as_float(sum(abs(tensor - bl_tensor(expected)))) < 1d-12, what)
    end subroutine

    subroutine values()
        type(bl_value) :: tree
        tree = bl_dict([character(4) :: "a", "long"], [bl_value(2_int64**40), &
                       bl_tuple([bl_value("text "), bl_value(.true.), bl_value(0.1d0), bl_none()])])
        call check(bl_len(tree) == 2, "a dict's length")
        call check(bl_as_string(bl_key_at(tree, 1)) == "a", "a key")
        call check(bl_as_int(bl_get(tree, "a")) == 2_int64**40, "an integer")
        call check(len(bl_as_string(bl_at(bl_at(tree, 2), 1))) == 5, "a string")
        call check(abs(bl_as_float(bl_at(bl_get(tree, "long"), 3)) - 0.1d0) <= 0, "a real")
        call check(len(bl_message(tree)) == 0, "no message")
        call check_error(bl_at(tree, 0), "count from 1 to 2")
        call check_error(bl_at(bl_value(1), 1), "a tuple or a dict")
        call check_error(bl_value(1_int8), "no bl_value")
        call check_error(bl_dict(["a"], [tree, tree]), "differ in number")
    end subroutine

    subroutine scopes()
        type(bl_scope) :: scope
        type(bl_value) :: first, kept, x
        integer :: step
        scope = bl_enter()
        first = bl_tensor(0d0)
        kept = bl_keep(bl_tensor(5d0))
        x = first
        do step = 1, 100
            x = bl_carry(scope, x + 1)
        end do
        call check_error(first, "stale")
        call check_near(bl_leave(scope, x + kept), 105d0, "a loop")
        call bl_drop(kept)
        call check_error(kept, "stale")
    end subroutine

    subroutine arrays()
        real(real64), target :: a(2, 3, 4)
        real(real64) :: b(4, 3), c(2, 3, 4), element
        real(real64), pointer :: p(:, :), whole(:, :, :)
        real(real32), pointer :: single(:, :)
        complex(real32) :: z(2)
        logical(c_bool) :: flags(3)
        integer :: numbers(3), stat
        character(200) :: message
        type(bl_value) :: t, shared
        call random_number(a)
        t = bl_tensor(a)
        call check(all(bl_shape(t) == [2, 3, 4]), "the shape")
        call bl_read(bl_call(bl_op("select"), bl_call(bl_op("select"), &
                     bl_call(bl_op("select"), t, 2, 3), 1, 0), 0, 1), element)
        call check(abs(element - a(2, 1, 4)) <= 0, "the index order")
        call bl_read(bl_call(bl_op("contiguous"), t), c)
        call check(all(abs(c - a) <= 0), "reading a row-major tensor")

        b = 0
        call bl_read(bl_tensor(a(:, 2, 4:2:-1)), b(4:1:-2, :))
        call check(all(abs(b(4:1:-2, :) - a(:, 2, 4:2:-1)) <= 0) .and. all(abs(b(1:3:2, :)) <= 0), "sections")

        shared = bl_tensor_over(a(2, :, 1:4:2))
        a(2, 3, 3) = 7
        call check_near(shared, a(2, :, 1:4:2), "a shared section")
        call bl_point_at(shared, p)
        call check(associated(p, a(2, :, 1:4:2)), "a pointer to a section")
        call bl_point_at(bl_call(bl_op("contiguous"), bl_tensor(a)), whole)
        call check(all(abs(whole - a) <= 0) .and. all(lbound(whole) == 1), "a pointer to a row-major tensor")
        call bl_point_at(bl_tensor(b(:0, :)), p)
        call check(all(shape(p) == [0, 3]), "a pointer to no elements")

        call bl_read(bl_tensor([(1.0, 2.0), (3.0, 0.0)])*(0.0, 1.0), z)
        call check(all(abs(z - [(-2.0, 1.0), (0.0, 3.0)]) <= 0), "complex numbers")
        call bl_read(bl_call(bl_op("gt"), bl_tensor([1, 2, 3]), 1), flags)
        call bl_read(bl_tensor(flags), numbers)
        call check(all(numbers == [0, 1, 1]), "logicals and integers")

        call bl_read(bl_tensor(transpose(b)), b, stat, message)
        call check(stat /= 0 .and. index(message, "(3, 4), and the array (4, 3)") > 0, message)
        call bl_read(bl_error("earlier"), b, stat, message)
        call check(stat /= 0 .and. message == "earlier", message)
        call bl_point_at(shared, single, stat, message)
        call check(stat /= 0 .and. index(message, "float32") > 0 .and. .not. associated(single), message)
        call check_error(bl_tensor_over(a(2:1:-1, :, :)), "backward")
        call check_error(bl_tensor([.true.]), "logical(c_bool)")
    end subroutine

    subroutine arithmetic()
        real(real64) :: a(2, 3), v(3)
        type(bl_value) :: t
        call random_number(a)
        call random_number(v)
        a = a + 0.5
        t = bl_tensor(a)
        call check_near(-t + t*t - t/3 + t**2 + t**t, -a + a*a - a/3 + a**2 + a**a, "operators")
        call check_near((0.1d0 + t)*(0.1d0 - t) + 0.1d0*t + 0.1d0/t + 0.1d0**t, &
                        (0.1d0 + a)*(0.1d0 - a) + 0.1d0*a + 0.1d0/a + 0.1d0**a, "a double on the left")
        call check_near((0.5 + t)*(0.5 - t) + 0.5*t + 0.5/t + 0.5**t, &
                        (0.5 + a)*(0.5 - a) + 0.5*a + 0.5/a + 0.5**a, "a real on the left")
        call check_near((3 + t)*(3 - t) + 3*t + 3/t + 3**t, &
                        (3 + a)*(3 - a) + 3*a + 3/a + 3**a, "an integer on the left")
        call check_near(sqrt(t) + exp(t)*log(t) + sin(t)/cos(t) + tanh(abs(-t)), &
                        sqrt(a) + exp(a)*log(a) + sin(a)/cos(a) + tanh(a), "functions")
        call check_near(sum(t, 2) + matmul(t, bl_tensor(v)), sum(a, 2) + matmul(a, v), "sum and matmul")
        call check_near(bl_call(bl_op("clamp"), t, a3=1), min(a, 1d0), "a skipped argument")
    end subroutine

    type(bl_value) function product_of(args)
        type(bl_value), intent(in) :: args(:)
        product_of = matmul(args(1), args(2)**2)
    end function

    type(bl_value) function cubes(args)
        type(bl_value), intent(in) :: args(:)
        cubes = sum(args(1)**3)*bl_tensor(1d0)
    end function

    type(bl_value) function with_aux(args)
        type(bl_value), intent(in) :: args(:)
        with_aux = bl_tuple([sum(args(1)*bl_stop_gradient(args(1))), args(1)])
    end function

    type(bl_value) function noise(args)
        type(bl_value), intent(in) :: args(:)
        noise = bl_call(bl_op("rand_like"), args(1))
    end function

    subroutine transforms()
        real(real64) :: w(2, 3), xs(3, 5), expected(2, 3, 5), second(3, 3)
        type(bl_value) :: f, each, x, pair
        integer :: i, n
        call random_number(w)
        call random_number(xs)
        do concurrent(i=1:2, n=1:5)
            expected(i, :, n) = 2*w(i, :)*xs(:, n)
        end do
        f = bl_fn(product_of)
        each = bl_compile(bl_vmap(bl_jacfwd(f, argnums=2), in_dims=[bl_shared, bl_last]))
        do i = 1, 3
            call check_near(bl_call(each, bl_tensor(w), bl_tensor(xs)), expected, "jacfwd")
        end do
        each = bl_vmap(bl_jacrev(f, 2, chunk_size=1), [bl_shared, 1], chunk_size=2)
        call check_near(bl_call(each, bl_tensor(w), bl_tensor(transpose(xs))), expected, "jacrev")
        pair = bl_call(bl_jacrev(f, [1, 2]), bl_tensor(w), bl_tensor(xs(:, 1)))
        call check_near(bl_at(pair, 2), expected(:, :, 1), "two argnums")

        f = bl_fn(cubes)
        x = bl_tensor(xs(:, 1))
        second = 0
        do i = 1, 3
            second(i, i) = 6*xs(i, 1)
        end do
        call check_near(bl_call(bl_vmap(bl_grad(f), out_dims=1), bl_tensor(xs)), transpose(3*xs**2), "grad")
        call check_near(bl_at(bl_call(bl_grad_and_value(f), x), 2), sum(xs(:, 1)**3), "grad_and_value")
        call check_near(bl_call(bl_hessian(f), x), second, "hessian")
        call check_near(bl_call(bl_hvp(f), bl_tuple([x]), x), 6*xs(:, 1)**2, "hvp")
        call check_near(bl_at(bl_call(bl_jvp(f), bl_tuple([x]), x), 2), 3*sum(xs(:, 1)**3), "jvp")
        call check_near(bl_call(bl_at(bl_call(bl_vjp(f), x), 2), bl_tensor(2d0)), 6*xs(:, 1)**2, "vjp")
        call check_near(bl_at(bl_call(bl_grad(bl_fn(with_aux), has_aux=.true.), x), 1), xs(:, 1), "has_aux")
        call check_near(bl_at(bl_tree_map(f, [bl_tuple([x])]), 1), sum(xs(:, 1)**3), "tree_map")
        call check_error(bl_call(bl_vmap(bl_fn(noise)), x), "random")
        call bl_read(bl_call(bl_vmap(bl_fn(noise), randomness=bl_randomness_same), x), xs(:, 1))
        call check(maxval(xs(:, 1)) <= minval(xs(:, 1)), "the same draws")
        call check_error(bl_vmap(f, in_dims=0), "count from 1")
    end subroutine

    subroutine models()
        character(4096) :: folder
        call get_command_argument(1, folder)
        call check(bl_len(bl_load_model(trim(folder)//"/script.pt  ")) == 2, "a padded path")
        call check_error(bl_load_exported_model(trim(folder)//"/script.pt"), "TorchScript")
    end subroutine
end module

program module_tests
    use checks
    implicit none
    call values()
    call scopes()
    call arrays()
    call arithmetic()
    call transforms()
    call models()
end program
