fortran_option = get_option('fortran').disable_auto_if(meson.is_subproject())
has_fortran = add_languages('fortran', required: fortran_option, native: false)
if has_fortran
    fortran = meson.get_compiler('fortran')
    # Earlier ones do not pass arrays of any type to C.
    has_fortran = fortran_option.require(
        fortran.get_id() == 'gcc' and fortran.version().version_compare('>=12'),
        error_message: 'the Fortran module needs gfortran 12 or later',
    ).allowed()
endif
summary('Fortran module', has_fortran, bool_yn: true)
if not has_fortran
    subdir_done()
endif

# Where ISO_Fortran_binding.h is, which must be that compiler's.
fortran_headers = run_command(fortran.cmd_array(), '-print-file-name=include', check: true).stdout().strip()

# Some of PyPI's torch packages hold an old libgfortran, so libtorch's folder must stay off the search
# path of this library and its programs. Meson would add it to whatever has libbatchlift in link_with.
library_folder = import('fs').parent(batchlift_lib.full_path())
fortran_lib = shared_library(
    'batchlift-fortran',
    'arrays.f90',
    'batchlift.f90',
    'c_api.f90',
    'descriptors.c',
    'functions.f90',
    'intrinsics.f90',
    'operators.f90',
    'transforms.f90',
    'values.f90',
    c_args: '-idirafter' + fortran_headers,
    fortran_args: ['-std=f2018', '-frecursive'],  # callbacks and threads enter any procedure again
    dependencies: batchlift_dep.partial_dependency(includes: true, sources: true),
    link_args: batchlift_lib.full_path(),
    link_depends: batchlift_lib,
    build_rpath: library_folder,
    link_language: 'fortran',
    version: meson.project_version(),
    install: true,
    install_rpath: '$ORIGIN',
)
batchlift_fortran_dep = declare_dependency(
    link_with: fortran_lib,
    include_directories: fortran_lib.private_dir_include(),
    link_args: f'-Wl,-rpath-link,@library_folder@:@torch_lib@',
)
meson.override_dependency('batchlift-fortran', batchlift_fortran_dep)

# A .mod file is for one compiler and one processor, so it goes with the libraries.
custom_target(
    'fortran-module',
    output: 'batchlift.mod',
    command: ['cp', fortran_lib.full_path() + '.p/batchlift.mod', '@OUTPUT@'],
    depends: fortran_lib,
    install: true,
    install_dir: get_option('libdir') / 'batchlift/fortran',
    install_tag: 'devel',
)
