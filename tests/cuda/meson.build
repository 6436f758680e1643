# Only a libtorch without CUDA has room for a stand-in.
if not import('fs').is_file(torch_lib / 'libtorch_cuda.so')
    shared_library(
        'batchlift-standin',
        'standin_device.cpp',
        'standin_kernels.cpp',
        cpp_args: torch_cpp_args,
        dependencies: torch_dep,
        link_args: '-Wl,-z,nodelete',
        override_options: ['optimization=0'],
        build_by_default: false,
    )
endif

executable('batchlift-cuda-ranks', 'ranks.c', dependencies: batchlift_dep)
