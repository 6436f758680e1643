# What building and running Batchlift needs. scripts/ installs it into .env/.
name: batchlift
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.14.1=cpu_mkl*
  - check
  - jansson
  - libzip
  - meson
  - ninja
  - pkg-config
  - c-compiler
  - cxx-compiler
  - fortran-compiler
  # Meson runs on Python; this is the version that pytorch 2.14.1, a test package, is built for.
  - python=3.13
