# Sourced by the scripts: installs packages, puts them on the paths, and builds.
# Progress goes to standard error, so that a command's own output can be piped.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
packages=$root/scripts/packages
mkdir -p "${BATCHLIFT_ENV:-$root/.env}"
environments=$(cd "${BATCHLIFT_ENV:-$root/.env}" && pwd)
prefix=$environments/main

export PATH=$prefix/bin:$PATH
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}
export PYTHONNOUSERSITE=1
export CCACHE_DIR=${CCACHE_DIR:-$environments/ccache}

# use_build FOLDER: makes it the build folder, with its programs and module first on the paths.
use_build() {
    build=$1
    export PATH=$build/coverage:$build/examples:$build/bench:$build/tests:$build/tests/cuda:$PATH
    export PYTHONPATH=$build/runtime/python${PYTHONPATH:+:$PYTHONPATH}
}
use_build "$root/build"

listed_in() {
    sed -E '/^[[:space:]]*(#|$)/d' "$1"
}

build_packages() {
    sed -nE '/^dependencies:/,$ s/^ +- +//p' "$root/environment.yml"
}

conda_install() {
    local tool action=install
    [ -d "$prefix/conda-meta" ] || action=create
    for tool in micromamba "${MAMBA_EXE:-mamba}" "${CONDA_EXE:-conda}"; do
        if command -v "$tool" >/dev/null; then
            "$tool" $action --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@"
            return
        fi
    done
    echo "Batchlift's scripts need micromamba, mamba or conda, and none is on the PATH."
    echo "micromamba is one file and needs no root access. To get it, see"
    echo "  https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    echo "With a libtorch of your own, run instead: meson setup build -Dlibtorch=DIR"
    exit 1
}

pip_install() {
    "$prefix/bin/python" -m pip install --quiet --root-user-action ignore "$@"
}

# venv_install NAME PACKAGE...: into a virtual environment on top of the main one.
venv_install() {
    local folder=$environments/$1
    [ -x "$folder/bin/python" ] ||
        "$prefix/bin/python" -m venv --system-site-packages --without-pip "$folder"
    "$folder/bin/python" -m pip install --quiet "${@:2}"
}

# ensure STAMP INSTALLER...: runs the installer on the packages read from standard input, unless
# the stamp file lists them all. Nothing is ever removed, so checkouts can share the environments.
ensure() {
    local stamp=$1 package wanted=() missing=()
    while read -r package; do
        wanted+=("$package")
        grep -qsxF -- "$package" "$stamp" || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "Installing into $(dirname "$stamp"): ${missing[*]}" >&2
    (
        if command -v flock >/dev/null; then flock 9; fi
        "${@:2}" "${wanted[@]}" >&2
        printf '%s\n' "${missing[@]}" >>"$stamp"
    ) 9>"$environments/lock"
}

install_for_building() {
    build_packages | ensure "$prefix/.installed-conda" conda_install
}

install_for_testing() {
    { build_packages; listed_in "$packages/test.conda"; } |
        ensure "$prefix/.installed-conda" conda_install
    listed_in "$packages/test.pip" | ensure "$prefix/.installed-pip" pip_install
}

# install_venv NAME: the environment that scripts/packages/NAME.pip lists.
install_venv() {
    listed_in "$packages/$1.pip" | ensure "$environments/$1/.installed-pip" venv_install "$1"
}

# configure FOLDER [OPTION...]: sets a build folder up, or applies the options to it. Packages
# that were installed since the last time may be optional dependencies, so Meson looks again.
configure() {
    local folder=$1 stamp=$1/.configured options=("${@:2}") output
    [ -f "$folder/build.ninja" ] || options=(-Dlibtorch="$prefix" "${options[@]}")
    [ ${#options[@]} -eq 0 ] && [ "$stamp" -nt "$prefix/.installed-conda" ] && return
    output=$(meson setup --reconfigure "$folder" "$root" "${options[@]}" 2>&1) || {
        echo "$output" >&2
        exit 1
    }
    touch "$stamp"
}

# compile [TARGET...]: silent when there is nothing to do.
compile() {
    configure "$build"
    case $(ninja -C "$build" -n "$@") in
    *"no work to do"*) ;;
    *) ninja -C "$build" "$@" >&2 ;;
    esac
}

# run_sanitized SUITE...: builds the C tests with AddressSanitizer and UBSan, and runs these suites.
run_sanitized() {
    local folder=$root/build-sanitize
    # Without optimisation this compiles several times faster, and the tests' time is mostly libtorch's.
    configure "$folder" -Db_sanitize=address,undefined -Db_lundef=false -Doptimization=0 \
        -Dc_args=-g1 -Dcpp_args=-g1
    ninja -C "$folder" --quiet tests/batchlift-tests
    # The search for leaks takes half a second for each process, so a suite's tests share one.
    printf '%s\n' "$@" |
        ASAN_OPTIONS=detect_leaks=1:allocator_may_return_null=1:handle_abort=1 \
            UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 OMP_WAIT_POLICY=passive CK_FORK=no \
            xargs -P "$(nproc)" -I{} env CK_RUN_SUITE={} "$folder/tests/batchlift-tests"
}
