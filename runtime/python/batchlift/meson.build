# The package is put together in the build folder, so that its parent can go on PYTHONPATH.
package_files = [
    '__init__.py',
    '_autograd.py',
    '_bridge.py',
    '_checkpoint.py',
    '_collectives.py',
    '_compile.py',
    '_control.py',
    '_dynamo.py',
    '_elementwise.py',
    '_export.py',
    '_extras.py',
    '_function.py',
    '_host.py',
    '_indexing.py',
    '_libtorch.py',
    '_mappings.py',
    '_native.pyi',
    '_ragged.py',
    '_reachable.py',
    '_replayed.py',
    '_settings.py',
    '_statistics.py',
    '_subclasses.py',
    '_surroundings.py',
    '_transformed.py',
    '_transforms.py',
    'py.typed',
]

foreach name : package_files
    import('fs').copyfile(name)
endforeach

configure_file(
    output: 'libtorch.json',
    output_format: 'json',
    configuration: {'version': torch_version, 'tried': torch_tried, 'newest_tried': newest_torch},
    install_dir: python.get_install_dir(pure: false, subdir: 'batchlift'),
    install_tag: 'python-runtime',
)

extension_rpath = dependency_rpath
if not get_option('wheel')
    to_library = import('fs').relative_to(
        get_option('prefix') / get_option('libdir'),
        get_option('prefix') / python.get_install_dir(pure: false, subdir: 'batchlift'),
    )
    extension_rpath = f'$ORIGIN/@to_library@:@dependency_rpath@'
endif

python.extension_module(
    '_native',
    extension_sources,
    cpp_args: torch_cpp_args,
    include_directories: inner_include,
    dependencies: [batchlift_dep, torch_dep, python_dep],
    link_depends: gates,
    install: true,
    install_rpath: extension_rpath,
    subdir: 'batchlift',
)
python.install_sources(package_files, pure: false, subdir: 'batchlift')
