project(
    'batchlift',
    'c',
    'cpp',
    version: '0.1.0',
    license: 'BSD-3-Clause',
    meson_version: '>=1.3',
    default_options: [
        'c_std=c11',
        'cpp_std=c++20',
        'warning_level=2',
        'optimization=2',
        'debug=false',
    ],
)

add_project_arguments('-D_DEFAULT_SOURCE', '-Wno-missing-field-initializers', language: 'c')

cc = meson.get_compiler('c')
cpp = meson.get_compiler('cpp')

torch_root = get_option('libtorch')
if torch_root == ''
    torch_python = import('python').find_installation('python3', required: false)
    if torch_python.found()
        # pip hides the environment's packages from a build through variables, which -E ignores.
        foreach flags : [[], ['-E']]
            if torch_root == ''
                located = run_command(torch_python, flags, files('packaging/locate_torch.py'), check: true)
                torch_root = located.stdout().strip()
            endif
        endforeach
    endif
    if torch_root == ''
        error(
            'libtorch was not found. Run `pip install torch` first, or pass -Dlibtorch=DIR.',
            'With uv or python -m build, turn build isolation off.',
        )
    endif
endif
torch_root = meson.global_source_root() / torch_root  # an absolute path stays as it is
if not import('fs').is_dir(torch_root / 'include/ATen')
    error(f'@torch_root@ is not a libtorch folder: it has no include/ATen.')
endif

torch_cpp_args = ['-isystem' + torch_root / 'include', '-isystem' + torch_root / 'include/torch/csrc/api/include']

# The shim relies on libtorch's internals, which change with each minor version.
torch_version = []
foreach part : ['MAJOR', 'MINOR', 'PATCH']
    torch_version += cpp.get_define(
        f'TORCH_VERSION_@part@',
        prefix: '#include <torch/version.h>',
        args: torch_cpp_args,
    )
endforeach
torch_minor = torch_version[0] + '.' + torch_version[1]
torch_version = '.'.join(torch_version)
tried_versions = import('fs').read('packaging/torch-versions.txt').split()
oldest_torch = tried_versions[0]
newest_torch = tried_versions[-1]
if torch_minor.version_compare('<' + oldest_torch)
    error(
        f'Batchlift needs libtorch @oldest_torch@ or later, but @torch_root@ has @torch_version@.',
        f'Run `pip install --upgrade "torch>=@oldest_torch@"`, or pass -Dlibtorch=DIR with a newer one.',
    )
endif
torch_tried = torch_minor in tried_versions
if not torch_tried
    warning(
        f'libtorch @torch_version@ is untried: the newest that Batchlift was tested with is @newest_torch@.',
        'The build goes on if a short self-check passes.',
    )
endif
summary('libtorch', f'@torch_version@ in @torch_root@' + (torch_tried ? '' : ' (untried)'))

torch_lib = torch_root / 'lib'
cuda_option = get_option('cuda').require(
    import('fs').is_file(torch_lib / 'libtorch_cuda.so'),
    error_message: f'the libtorch in @torch_root@ has no CUDA kernels',
)
# libtorch_cuda registers its kernels when it is loaded, and a linker would drop it as unused.
cuda_link_args = []
if cuda_option.allowed()
    cuda_link_args = ['-Wl,--push-state,--no-as-needed', torch_lib / 'libtorch_cuda.so']
    cuda_link_args += [torch_lib / 'libc10_cuda.so', '-Wl,--pop-state']
endif
summary('CUDA kernels', cuda_link_args != [], bool_yn: true)

torch_dep = declare_dependency(
    dependencies: [cpp.find_library('torch_cpu', dirs: torch_lib), cpp.find_library('c10', dirs: torch_lib)],
    link_args: cuda_link_args,
)

jansson_dep = dependency('jansson', required: false, allow_fallback: true)
if not jansson_dep.found()
    error(
        'jansson\'s headers were not found. Install them and pkg-config:',
        '`apt install libjansson-dev pkg-config`, `dnf install jansson-devel pkgconf`,',
        'or `conda install -c conda-forge jansson pkg-config`.',
    )
endif
# The wheel has no use for it: in Python, torch loads models.
libzip_dep = dependency('', required: false)
if not get_option('wheel')
    libzip_dep = dependency('libzip', required: get_option('tool').enabled() or get_option('tests').enabled())
    summary('Loads models, with libzip', libzip_dep.found(), bool_yn: true)
endif
system_deps = [dependency('threads'), cc.find_library('m')]

# Where installed files look for the libraries that they were built against.
dependency_folders = [torch_lib]
jansson_lib = jansson_dep.get_variable('libdir', default_value: torch_lib)
libzip_lib = libzip_dep.found() ? libzip_dep.get_variable('libdir', default_value: jansson_lib) : jansson_lib
foreach folder : [jansson_lib, libzip_lib]
    if folder not in dependency_folders and not folder.startswith('/usr/lib')
        dependency_folders += folder
    endif
endforeach
dependency_rpath = ':'.join(dependency_folders)

subdir('runtime')
subdir('rules')

# The whole runtime with its inner headers, for the coverage tool and the tests.
batchlift_internal_dep = declare_dependency(
    link_whole: [runtime_lib, rules_lib],
    include_directories: [public_include, inner_include],
    sources: ops_header,
    dependencies: [torch_dep, jansson_dep, libzip_dep, system_deps],
)

self_check = executable(
    'self-check',
    'packaging/self_check.c',
    dependencies: batchlift_internal_dep,
    build_by_default: false,
)
# What the library and the Python module wait for.
gates = []
if not torch_tried
    gates += custom_target(output: 'self-check.txt', command: [self_check, torch_version], capture: true)
endif

library_link_args = [
    '-Wl,-z,nodelete',  # libtorch keeps pointers to the hooks
    '-Wl,--version-script=' + meson.current_source_dir() / 'packaging/exports.map',
]

if get_option('wheel')
    # The extension holds the whole library, and uses the libtorch that `import torch` has loaded.
    batchlift_dep = declare_dependency(
        link_whole: [runtime_lib, rules_lib],
        link_args: library_link_args,
        include_directories: public_include,
        sources: ops_header,
        dependencies: [jansson_dep, system_deps],
    )
    subdir('runtime/python')
    subdir_done()
endif

batchlift_lib = shared_library(
    'batchlift',
    link_whole: [runtime_lib, rules_lib],
    dependencies: [torch_dep, jansson_dep, libzip_dep, system_deps],
    link_args: library_link_args,
    link_depends: ['packaging/exports.map', gates],
    link_language: 'cpp',
    version: meson.project_version(),
    install: true,
    install_rpath: dependency_rpath,
)

# The public API, for users' programs.
batchlift_dep = declare_dependency(
    link_with: batchlift_lib,
    link_args: '-Wl,-rpath-link,' + torch_lib,  # conda's linker would look in its own prefix first
    include_directories: public_include,
    sources: ops_header,
    dependencies: system_deps,
)

# The same with libtorch's own headers, for batchlift.hpp.
batchlift_cpp_dep = declare_dependency(compile_args: torch_cpp_args, dependencies: [batchlift_dep, torch_dep])

subdir('runtime/fortran')
subdir('packaging')
subdir('runtime/collectives/mpi')

# A subproject builds the tool and the Python module only when asked to.
tool_option = get_option('tool').disable_auto_if(meson.is_subproject())
has_tool = tool_option.enable_if(get_option('tests').enabled()).allowed() and libzip_dep.found()
if has_tool
    subdir('coverage')
endif
subdir('runtime/python')

if not meson.is_subproject()
    subdir('bench')
    subdir('examples')
    check_dep = dependency('check', required: get_option('tests').require(has_tool))
    if check_dep.found()
        subdir('tests')
    endif
endif
