digits_dep = declare_dependency(sources: files('digits.c'), include_directories: '.', dependencies: batchlift_dep)
digits_file = files('data/digits.safetensors')

quickstart = executable('quickstart', 'quickstart.c', dependencies: digits_dep)
newton = executable('newton', 'newton.c', dependencies: batchlift_dep)
ensemble = executable('ensemble', 'ensemble.c', dependencies: digits_dep)
physics_informed = executable('physics-informed', 'physics_informed.c', dependencies: batchlift_dep)
module_gradients = executable(
    'module-gradients',
    'module_gradients.cpp',
    dependencies: batchlift_cpp_dep,
    override_options: ['optimization=0'],  # libtorch's headers take far longer to optimise than to run
    build_by_default: false,
)
dp_sgd = executable('dp_sgd', 'dp_sgd.c', dependencies: digits_dep)
influence = executable('influence', 'influence.c', dependencies: digits_dep)
tour = executable('tour', 'tour.c', dependencies: batchlift_dep)
executable('material-tangent', 'material/tangent.c', dependencies: batchlift_dep)
executable('material-speed', 'material/speed.c', dependencies: batchlift_dep)
if has_fortran
    executable('material-tangent-fortran', 'material/tangent.f90', dependencies: batchlift_fortran_dep)
endif
