! Per-example gradients of a linear model's squared error.
!
!   gfortran per_example_gradients.f90 $(pkg-config --cflags --libs batchlift-fortran)
module model
    use batchlift
    implicit none
contains
    ! (w . x - y)^2 for one example.
    type(bl_value) function loss(args)
        type(bl_value), intent(in) :: args(:)
        associate (w => args(1), x => args(2), y => args(3))
            loss = (sum(w*x) - y)**2
        end associate
    end function
end module

program per_example_gradients
    use model
    implicit none
    double precision :: w(3), xs(3, 4), ys(4), gradients(3, 4)
    type(bl_value) :: each
    integer :: i

    call random_number(w)
    call random_number(xs)
    call random_number(ys)

    each = bl_vmap(bl_grad(bl_fn(loss)), in_dims=[bl_shared, 2, 1])
    call bl_read(bl_call(each, bl_tensor(w), bl_tensor(xs), bl_tensor(ys)), gradients)

    do i = 1, size(ys)
        if (any(abs(gradients(:, i) - 2*(dot_product(w, xs(:, i)) - ys(i))*xs(:, i)) > 1d-12)) error stop
    end do
    print "(i0, a)", size(ys), " per-example gradients match the formula"
end program
