! Arithmetic on values. Either side may be a number.
module batchlift_operators
    use batchlift_functions
    implicit none

    interface operator(+)
        module procedure plus, real64_plus, real32_plus, integer_plus
    end interface
    interface operator(-)
        module procedure minus, real64_minus, real32_minus, integer_minus, negated
    end interface
    interface operator(*)
        module procedure times, real64_times, real32_times, integer_times
    end interface
    interface operator(/)
        module procedure over, real64_over, real32_over, integer_over
    end interface
    interface operator(**)
        module procedure power, real64_power, real32_power, integer_power
    end interface
contains
    type(bl_value) function plus(a, b)
        type(bl_value), intent(in) :: a
        class(*), intent(in) :: b
        plus = bl_call(bl_op("add"), a, b)
    end function

    type(bl_value) function real64_plus(a, b)
        real(real64), intent(in) :: a
        type(bl_value), intent(in) :: b
        real64_plus = plus(to_value(a), b)
    end function

    type(bl_value) function real32_plus(a, b)
        real(real32), intent(in) :: a
        type(bl_value), intent(in) :: b
        real32_plus = plus(to_value(a), b)
    end function

    type(bl_value) function integer_plus(a, b)
        integer, intent(in) :: a
        type(bl_value), intent(in) :: b
        integer_plus = plus(to_value(a), b)
    end function

    type(bl_value) function minus(a, b)
        type(bl_value), intent(in) :: a
        class(*), intent(in) :: b
        minus = bl_call(bl_op("sub"), a, b)
    end function

    type(bl_value) function real64_minus(a, b)
        real(real64), intent(in) :: a
        type(bl_value), intent(in) :: b
        real64_minus = minus(to_value(a), b)
    end function

    type(bl_value) function real32_minus(a, b)
        real(real32), intent(in) :: a
        type(bl_value), intent(in) :: b
        real32_minus = minus(to_value(a), b)
    end function

    type(bl_value) function integer_minus(a, b)
        integer, intent(in) :: a
        type(bl_value), intent(in) :: b
        integer_minus = minus(to_value(a), b)
    end function

    type(bl_value) function times(a, b)
        type(bl_value), intent(in) :: a
        class(*), intent(in) :: b
        times = bl_call(bl_op("mul"), a, b)
    end function

    type(bl_value) function real64_times(a, b)
        real(real64), intent(in) :: a
        type(bl_value), intent(in) :: b
        real64_times = times(to_value(a), b)
    end function

    type(bl_value) function real32_times(a, b)
        real(real32), intent(in) :: a
        type(bl_value), intent(in) :: b
        real32_times = times(to_value(a), b)
    end function

    type(bl_value) function integer_times(a, b)
        integer, intent(in) :: a
        type(bl_value), intent(in) :: b
        integer_times = times(to_value(a), b)
    end function

    type(bl_value) function over(a, b)
        type(bl_value), intent(in) :: a
        class(*), intent(in) :: b
        over = bl_call(bl_op("div"), a, b)
    end function

    type(bl_value) function real64_over(a, b)
        real(real64), intent(in) :: a
        type(bl_value), intent(in) :: b
        real64_over = over(to_value(a), b)
    end function

    type(bl_value) function real32_over(a, b)
        real(real32), intent(in) :: a
        type(bl_value), intent(in) :: b
        real32_over = over(to_value(a), b)
    end function

    type(bl_value) function integer_over(a, b)
        integer, intent(in) :: a
        type(bl_value), intent(in) :: b
        integer_over = over(to_value(a), b)
    end function

    type(bl_value) function power(a, b)
        type(bl_value), intent(in) :: a
        class(*), intent(in) :: b
        power = bl_call(bl_op("pow"), a, b)
    end function

    type(bl_value) function real64_power(a, b)
        real(real64), intent(in) :: a
        type(bl_value), intent(in) :: b
        real64_power = power(to_value(a), b)
    end function

    type(bl_value) function real32_power(a, b)
        real(real32), intent(in) :: a
        type(bl_value), intent(in) :: b
        real32_power = power(to_value(a), b)
    end function

    type(bl_value) function integer_power(a, b)
        integer, intent(in) :: a
        type(bl_value), intent(in) :: b
        integer_power = power(to_value(a), b)
    end function

    type(bl_value) function negated(a)
        type(bl_value), intent(in) :: a
        negated = bl_call(bl_op("neg"), a)
    end function
end module
