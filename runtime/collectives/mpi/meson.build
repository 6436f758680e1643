mpi_option = get_option('mpi').disable_auto_if(meson.is_subproject())
mpi_dep = dependency('mpi', language: 'c', method: 'config-tool', required: mpi_option)

if mpi_dep.found()
    mpi_lib = shared_library(
        'batchlift-mpi',
        'transport.c',
        dependencies: [batchlift_dep, mpi_dep],
        gnu_symbol_visibility: 'hidden',
        version: meson.project_version(),
        install: true,
        install_rpath: '$ORIGIN:' + dependency_rpath,
    )
    batchlift_mpi_dep = declare_dependency(link_with: mpi_lib, dependencies: [batchlift_dep, mpi_dep])
endif
