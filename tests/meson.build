test_sources = files(
    'rules_loss.c',
    'rules_optimizer.c',
    'rules_pointwise.c',
    'rules_reduction.c',
    'main.c',
    'support.c',
    'coverage_batching.c',
    'coverage_derivatives.c',
    'coverage_reports.c',
    'coverage_samples.c',
    'coverage_support.c',
    'argument_names.c',
    'benchmark.c',
    'clipping.c',
    'collectives.c',
    'compile.c',
    'compile_kernels.c',
    'compile_samples.c',
    'compose.c',
    'control.c',
    'custom.c',
    'dispatch.c',
    'derivative_rules.c',
    'elementwise.c',
    'export.c',
    'fuzz.c',
    'fuzz_api.c',
    'fuzz_parsers.c',
    'grad.c',
    'memory.c',
    'graph.c',
    'rules_linalg.c',
    'rules_sequences.c',
    'safetensors.c',
    'rules_nn.c',
    'rules_indexing.c',
    'rules_random.c',
    'rules_shapes.c',
    'values.c',
    'vmap.c',
    'programs.c',
    'threads.c',
    'writes.c',
)

c_tests = executable(
    'batchlift-tests',
    test_sources,
    dependencies: [batchlift_internal_dep, coverage_dep, check_dep, workloads_dep],
    link_depends: coverage_tool,  # a test runs it
)
# A new process pays for libtorch's start-up again, so a suite's tests share one.
fs = import('fs')
foreach source : test_sources
    if fs.read(source).contains('\nTEST')
        suite = fs.stem(source)
        settings = {'CK_RUN_SUITE': suite, 'CK_FORK': 'no', 'OMP_WAIT_POLICY': 'passive'}
        test(suite, c_tests, env: settings, timeout: 600, verbose: true)
    endif
endforeach

kernels_alone = executable(
    'kernels-alone',
    'kernels_alone.c',
    '../runtime/plan/kernels/choose.c',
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
    dependencies: [batchlift_cpp_dep, check_dep],
    override_options: ['optimization=0'],
    build_by_default: false,
)
test('cpp', cpp_tests, timeout: 600, verbose: true)
test('dp_sgd', dp_sgd, args: digits_file, timeout: 300)

if mpi_dep.found()
    ranks = find_program('../scripts/ranks')
    two_ranks = executable('two-ranks', 'two_ranks.c', dependencies: [batchlift_mpi_dep, digits_dep])
    test('two ranks', ranks, args: ['2', two_ranks, digits_file], timeout: 330)
    two_ranks_in_pieces = executable(
        'two-ranks-in-pieces',
        'two_ranks.c',
        '../runtime/mpi/transport.c',
        c_args: '-DPIECE_BYTES=500',
        dependencies: [batchlift_dep, mpi_dep, digits_dep],
    )
    test('two ranks, in pieces', ranks, args: ['2', two_ranks_in_pieces, digits_file], timeout: 330)
    test('scaling benchmark', ranks, args: ['2', bench_ranks, 'tiny'], timeout: 330)
endif

# Driven by pytest.
executable('copy-safetensors', 'copy_safetensors.c', dependencies: batchlift_internal_dep)
executable('export-workloads', 'export_workloads.c', dependencies: [batchlift_internal_dep, workloads_dep])

subdir('cuda')
