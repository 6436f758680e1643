# The tool reads its samples when it runs: through a link to this folder in a build tree, and from
# the data folder once installed.
coverage_data = get_option('datadir') / 'batchlift'
run_command('ln', '-sfn', meson.current_source_dir(), meson.current_build_dir() / 'data', check: true)
up_to_prefix = '.'
foreach part : get_option('bindir').split('/')
    up_to_prefix = up_to_prefix / '..'
endforeach

coverage_sources = files(
    'command/device.c',
    'command/files.c',
    'command/jobs.c',
    'command/model_ops.c',
    'command/op_list.c',
    'command/options.c',
    'command/selection.c',
    'report/diff.c',
    'report/format_data.c',
    'report/format_html.c',
    'report/format_text.c',
    'report/format_xlsx.c',
    'report/report.c',
    'report/sheet_list.c',
    'report/sheet_summary.c',
    'report/worksheet.c',
    'trackers/batching/categories.c',
    'trackers/batching/check.c',
    'trackers/batching/check_derivatives.c',
    'trackers/batching/curve.c',
    'trackers/batching/reference.c',
    'trackers/batching/special_points.c',
    'trackers/batching/tracker.c',
    'trackers/checks.c',
    'trackers/compare.c',
    'trackers/derivatives/check.c',
    'trackers/derivatives/compositions.c',
    'trackers/derivatives/hlo_ops.c',
    'trackers/derivatives/tracker.c',
    'trackers/draw.c',
    'trackers/export/check.c',
    'trackers/export/tracker.c',
    'trackers/forms.c',
    'trackers/samples.c',
    'trackers/trackers.c',
)

# iconv is part of the C library, unless GNU libiconv's header stands in front of it, as in conda.
iconv_use = '#include <iconv.h>\nint main(void) { return !iconv_open("", ""); }'
iconv_dep = []
if not cc.links(iconv_use, dependencies: libzip_dep, name: 'iconv in the C library')
    iconv_dep = cc.find_library('iconv', dirs: libzip_lib)
endif

coverage_lib = static_library(
    'trackers',
    coverage_sources,
    ops_header,
    c_args: [
        '-DBUILD_TREE_DATA="data"',
        '-DINSTALLED_DATA="@0@"'.format(up_to_prefix / coverage_data),
        f'-DLIBTORCH_VERSION="@torch_version@"',
    ],
    include_directories: [public_include, inner_include, include_directories('..')],
    dependencies: [jansson_dep, libzip_dep, iconv_dep],
)

# The tool without its main function, for the tests.
coverage_dep = declare_dependency(
    link_whole: coverage_lib,  # so that a name which the runtime has too is an error
    include_directories: include_directories('..'),
    dependencies: [batchlift_internal_dep, libzip_dep, iconv_dep],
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
install_data('report/page.html', 'trackers/export/reference.json', install_dir: coverage_data, preserve_path: true)
