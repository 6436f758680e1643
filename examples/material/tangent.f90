! The tangent d(stress_i)/d(strain_j) of export.py's material law, at each point.
program material_tangent
    use batchlift
    implicit none
    integer, parameter :: points = 10000
    double precision, target :: strain(6, points), tangent(6, 6, points)
    type(bl_value) :: model, each
    integer :: in, out

    open (newunit=in, file="strains.bin", access="stream", status="old")
    read (in) strain

    model = bl_load_model("material.pt2")
    each = bl_vmap(bl_jacfwd(bl_at(model, 1), argnums=2), in_dims=[bl_shared, 2])
    call bl_read(bl_call(each, bl_at(model, 2), bl_tensor_over(strain)), tangent)

    open (newunit=out, file="tangents.bin", access="stream", status="replace")
    write (out) tangent
end program
