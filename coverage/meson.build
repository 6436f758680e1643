# The tool reads its samples when it runs: through a link to this folder in a build tree, and from
# the data folder once installed.
coverage_data = get_option('datadir') / 'batchlift'
run_command('ln', '-sfn', meson.current_source_dir(), meson.current_build_dir() / 'data', check: true)
up_to_prefix = '.'
foreach part : get_option('bindir').split('/')
    up_to_prefix = up_to_prefix / '..'
endforeach

coverage_lib = static_library(
    'trackers',
    'categories.c',
    'check_batching.c',
    'check_derivatives.c',
    'check_hlo.c',
    'check_export.c',
    'checks.c',
    'compare.c',
    'device.c',
    'diff.c',
    'draw.c',
    'files.c',
    'format_data.c',
    'format_html.c',
    'format_text.c',
    'format_xlsx.c',
    'forms.c',
    'hlo_ops.c',
    'jobs.c',
    'op_list.c',
    'options.c',
    'report.c',
    'samples.c',
    'selection.c',
    'sheet_list.c',
    'sheet_summary.c',
    'tracker_batching.c',
    'tracker_derivatives.c',
    'tracker_export.c',
    'trackers.c',
    'worksheet.c',
    ops_header,
    c_args: [
        '-DBUILD_TREE_DATA="data"',
        '-DINSTALLED_DATA="@0@"'.format(up_to_prefix / coverage_data),
        f'-DLIBTORCH_VERSION="@torch_version@"',
    ],
    include_directories: [public_include, inner_include],
    dependencies: [jansson_dep, libzip_dep],
)

# The tool without its main function, for the tests.
coverage_dep = declare_dependency(
    link_whole: coverage_lib,  # so that a name which the runtime has too is an error
    include_directories: include_directories('..'),
    dependencies: [batchlift_internal_dep, libzip_dep],
)

coverage_tool = executable(
    'batchlift-coverage',
    'main.c',
    dependencies: coverage_dep,
    link_language: 'cpp',
    install: true,
    install_rpath: dependency_rpath,
)
install_subdir('samples', install_dir: coverage_data)
install_data('page.html', install_dir: coverage_data)
install_data('export_reference.json', install_dir: coverage_data)
