# Sourced by the scripts beside it. Makes .venv ready, and puts it first on PATH.
#
# If $PYTHON (by default python3) has torch, .venv borrows that interpreter's packages and adds only what is
# missing, so your own torch and Triton are used and your environment is left as it is.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
host_python=${PYTHON:-python3}

has() { "$1" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "${@:2}"; }
venv_install() { .venv/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }

# The newest that NVIDIA's driver can run, which is any built for its major version of CUDA or an earlier one.
install_torch() {
    local driver built release wanted='torch>=2.9'
    driver=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version *: *\([0-9][0-9]*\).*/\1/p' | head -1) || true
    if [ "${driver:-99}" -lt 12 ]; then
        echo "error: NVIDIA's driver is for CUDA $driver, and torch 2.9 and later need 12; update the driver" >&2
        exit 2
    fi
    # From 2.11, torch is built for CUDA 13. The loop would find that too, but at several GB a step.
    [ "${driver:-99}" -ge 13 ] || wanted='torch>=2.9,<2.11'
    while true; do
        venv_install "$wanted"
        read -r built release < <(.venv/bin/python -W ignore -c '
import torch
print((torch.version.cuda or "0").split(".")[0], ".".join(torch.__version__.split(".")[:2]))')
        [ "$built" -gt "${driver:-99}" ] || break
        wanted="torch>=2.9,<$release"
    done
}

if ! "$host_python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "error: Python 3.10 or later is needed; set PYTHON to one" >&2
    exit 2
fi

if [ ! -e .venv/created ]; then
    if has "$host_python" torch; then
        echo "Creating .venv on top of the torch in $("$host_python" -c 'import sys; print(sys.prefix)')" >&2
        if has "$host_python" pip; then
            "$host_python" -m venv --without-pip .venv
            # Otherwise `pip` would still be another Python's once .venv is active.
            printf '#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n' > .venv/bin/pip
            chmod +x .venv/bin/pip
        else
            "$host_python" -m venv .venv
        fi
        "$host_python" -c '
import site, sys
for folder in sys.path:
    if folder.endswith("-packages"):
        print(f"import site; site.addsitedir({folder!r})")
' > "$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
    elif [ -e /dev/kfd ]; then
        echo "error: this machine has an AMD GPU but no torch; install torch's ROCm build, then run this again" >&2
        exit 2
    else
        echo "Creating .venv and installing torch" >&2
        "$host_python" -m venv .venv
        install_torch
    fi
    touch .venv/created
fi

if [ "$(uname)" = Linux ] && ! has .venv/bin/python triton; then
    venv_install triton
fi

# Without a GPU the kernels are tested in Triton's interpreter, which in 3.6 needs an older NumPy.
if [ ! -e .venv/installed ] || [ pyproject.toml -nt .venv/installed ]; then
    if ! .venv/bin/python -W ignore -c '
import importlib.metadata as m, importlib.util as u, sys, torch
if torch.cuda.is_available() or not u.find_spec("triton"):
    sys.exit(0)
import triton
old = lambda version, limit: tuple(map(int, version.split(".")[:2])) < limit
sys.exit(not u.find_spec("numpy") or (old(triton.__version__, (3, 7)) and not old(m.version("numpy"), (2, 4))))
'; then
        venv_install 'numpy<2.4'
    fi
    # With a recent setuptools at hand, a machine that already has the dependencies needs no network.
    if .venv/bin/python -c 'import setuptools.command.bdist_wheel' 2>/dev/null; then
        venv_install --no-build-isolation -e '.[test]'
    else
        venv_install -e '.[test]'
    fi
    touch .venv/installed
fi

export PATH="$PWD/.venv/bin:$PATH"
