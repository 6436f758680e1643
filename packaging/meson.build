# What other builds find Batchlift by: Meson's subproject lookup, pkg-config and CMake.
meson.override_dependency('batchlift', batchlift_dep)
meson.override_dependency('batchlift-cpp', batchlift_cpp_dep)

install_subdir(
    '../runtime/include/batchlift',
    install_dir: get_option('includedir'),
    exclude_files: 'meson.build',
)

# The package files find the prefix from their own folder, so that it can be moved. pkg-config 0.29
# may replace a variable named "prefix" with the folder two levels up. That is wrong for a libdir
# such as lib/x86_64-linux-gnu, where the variable needs another name than Meson's generator gives it.
fs = import('fs')
prefix = get_option('prefix')
to_prefix = fs.relative_to(prefix, prefix / get_option('libdir') / 'pkgconfig')
torch_cflags = []
foreach flag : torch_cpp_args
    torch_cflags += flag.replace(' ', '\\ ')
endforeach
foreach name : ['batchlift.pc', 'batchlift-cpp.pc'] + (has_fortran ? ['batchlift-fortran.pc'] : [])
    configure_file(
        input: name + '.in',
        output: name,
        configuration: {
            'VERSION': meson.project_version(),
            'ROOT': to_prefix == '../..' ? 'prefix' : 'root',
            'TO_PREFIX': to_prefix,
            'LIBDIR': fs.relative_to(prefix / get_option('libdir'), prefix),
            'INCLUDEDIR': fs.relative_to(prefix / get_option('includedir'), prefix),
            'LIBTORCH': torch_root.replace(' ', '\\ '),
            'TORCH_CFLAGS': ' '.join(torch_cflags),
        },
        install_dir: get_option('libdir') / 'pkgconfig',
        install_tag: 'devel',
    )
endforeach

cmake_folder = get_option('prefix') / get_option('libdir') / 'cmake/Batchlift'
foreach name : ['BatchliftConfig.cmake', 'BatchliftConfigVersion.cmake']
    configure_file(
        input: name + '.in',
        output: name,
        configuration: {
            'VERSION': meson.project_version(),
            'MAJOR': meson.project_version().split('.')[0],
            'TO_INCLUDE': fs.relative_to(
                get_option('prefix') / get_option('includedir'),
                cmake_folder,
            ),
            'LIBTORCH': torch_root,
        },
        install_dir: get_option('libdir') / 'cmake/Batchlift',
    )
endforeach
