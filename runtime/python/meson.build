# The extension needs only Python's headers to build; torch is looked for when it is imported.
python_option = get_option('python').disable_auto_if(meson.is_subproject())
python = import('python').find_installation('python3', required: python_option)
python_dep = disabler()
if python.found()
    python_dep = python.dependency(version: '>=3.10', required: python_option)
endif

if python_dep.found()
    extension_sources = files(
        '../aten/python.cpp',
        'bindings.c',
        'call.c',
        'convert.c',
        'host.c',
        'indexing.c',
        'legacy_types.c',
        'module.c',
        'reading.c',
    )
    subdir('batchlift')
endif
