test_sources = files(
    'coverage/batching.c',
    'coverage/derivatives.c',
    'coverage/reports.c',
    'coverage/samples.c',
    'coverage/support.c',
    'fuzz/api.c',
    'fuzz/fuzz.c',
    'fuzz/models.c',
    'fuzz/parsers.c',
    'rules/argument_names.c',
    'rules/derivatives.c',
    'rules/extras.c',
    'rules/indexing.c',
    'rules/linalg.c',
    'rules/loss.c',
    'rules/nn.c',
    'rules/optimizer.c',
    'rules/pointwise.c',
    'rules/random.c',
    'rules/reduction.c',
    'rules/sequences.c',
    'rules/shapes.c',
    'runtime/benchmark.c',
    'runtime/c_conveniences.c',
    'runtime/clipping.c',
    'runtime/collectives.c',
    'runtime/compile.c',
    'runtime/compile_kernels.c',
    'runtime/compile_lanes.c',
    'runtime/compile_traces.c',
    'runtime/compile_samples.c',
    'runtime/compose.c',
    'runtime/control.c',
    'runtime/custom.c',
    'runtime/dispatch.c',
    'runtime/export.c',
    'runtime/grad.c',
    'runtime/graph.c',
    'runtime/groups.c',
    'runtime/memory.c',
    'runtime/model.c',
    'runtime/safetensors.c',
    'runtime/threads.c',
    'runtime/values.c',
    'runtime/vmap.c',
    'runtime/writes.c',
    'support/main.c',
    'support/programs.c',
    'support/support.c',
)

test_models = meson.current_source_dir() / 'models'
c_tests = executable(
    'batchlift-tests',
    test_sources,
    c_args: f'-DTEST_MODELS="@test_models@"',
    dependencies: [batchlift_internal_dep, coverage_dep, check_dep, workloads_dep],
    link_depends: coverage_tool,  # a test runs it
)
# A new process pays for libtorch's start-up again, so a suite's tests share one.
fs = import('fs')
foreach source : test_sources
    if fs.read(source).contains('\nTEST')
        suite = fs.name(fs.parent(source)) / fs.stem(source)
        settings = {'CK_RUN_SUITE': suite, 'CK_FORK': 'no', 'OMP_WAIT_POLICY': 'passive'}
        test(suite, c_tests, env: settings, timeout: 600, verbose: true)
    endif
endforeach

kernels_alone = executable(
    'kernels-alone',
    'runtime/kernels_alone.c',
    '../runtime/compile/kernels/choose.c',
    objects: kernel_objects,
    include_directories: inner_include,
    dependencies: system_deps,
)
test('kernels alone', kernels_alone, timeout: 120)

test('quickstart', quickstart, args: digits_file, timeout: 300)
test('self-check', self_check, args: torch_version)
test('newton', newton)
test('ensemble', ensemble, args: digits_file, timeout: 300)
test('tour', tour, workdir: meson.current_build_dir(), timeout: 300)
test('physics-informed', physics_informed, timeout: 300)
test('module-gradients', module_gradients, timeout: 300)

cpp_tests = executable(
    'batchlift-cpp-tests',
    'cpp/header.cpp',
    cpp_args: f'-DTEST_MODELS="@test_models@"',
    dependencies: [batchlift_cpp_dep, check_dep],
    override_options: ['optimization=0'],
    build_by_default: false,
)
test('cpp', cpp_tests, timeout: 600, verbose: true)
test('dp_sgd', dp_sgd, args: digits_file, timeout: 300)
test('influence', influence, args: digits_file, timeout: 300)

if has_fortran
    fortran_tests = executable(
        'batchlift-fortran-tests',
        'fortran/module.f90',
        dependencies: batchlift_fortran_dep,
        override_options: ['optimization=0'],
    )
    test('fortran', fortran_tests, args: test_models, timeout: 120)
endif

if mpi_dep.found()
    ranks = find_program('../scripts/ranks')
    two_ranks = executable('two-ranks', 'runtime/two_ranks.c', dependencies: [batchlift_mpi_dep, digits_dep])
    test('two ranks', ranks, args: ['2', two_ranks, digits_file], timeout: 330)
    two_ranks_in_pieces = executable(
        'two-ranks-in-pieces',
        'runtime/two_ranks.c',
        '../runtime/collectives/mpi/transport.c',
        c_args: '-DPIECE_BYTES=500',
        dependencies: [batchlift_dep, mpi_dep, digits_dep],
    )
    test('two ranks, in pieces', ranks, args: ['2', two_ranks_in_pieces, digits_file], timeout: 330)
    test('scaling benchmark', ranks, args: ['2', bench_ranks, 'tiny'], timeout: 330)
endif

# Driven by pytest.
executable('copy-safetensors', 'python/copy_safetensors.c', dependencies: batchlift_internal_dep)
executable('export-extremes', 'python/export_extremes.c', dependencies: coverage_dep)
executable('export-workloads', 'python/export_workloads.c', dependencies: [batchlift_internal_dep, workloads_dep])
executable('run-saved-model', 'conformance/run_saved_model.c', dependencies: batchlift_dep)
executable('run-hlo-rows', 'hlo/run_rows.c', dependencies: coverage_dep)

subdir('cuda')
