# The same sources, once for each instruction set. choose.c picks one at run time.
# The baseline says what it lacks, in case the build's own flags ask for more.
instruction_sets = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
    instruction_sets = {
        'baseline': ['-mno-avx2'],
        'avx2': ['-mavx2', '-mfma', '-mno-avx512f'],
        'avx512': ['-mavx512f', '-mavx512dq', '-mavx512bw', '-mavx512vl', '-mfma'],
    }
endif

kernel_objects = []
foreach name, flags : instruction_sets
    kernel_objects += static_library(
        'kernels-' + name,
        'copy.c',
        'lanes_double.c',
        'lanes_float.c',
        'map.c',
        'pooling.c',
        'product_double.c',
        'product_float.c',
        include_directories: inner_include,
        c_args: flags + ['-ffp-contract=fast', '-fno-math-errno'],
        gnu_symbol_visibility: 'hidden',
    ).extract_all_objects(recursive: false)
endforeach
