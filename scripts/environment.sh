# Sourced by the scripts beside it. Makes .venv ready, and puts it first on PATH.
#
# If $PYTHON (by default python3) has torch, .venv borrows that interpreter's packages and adds only what is
# missing, so your own torch and Triton are used and your environment is left as it is.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
host_python=${PYTHON:-python3}

has() { "$1" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "${@:2}"; }
venv_install() { .venv/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }

if ! "$host_python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "error: Python 3.10 or later is needed; set PYTHON to one" >&2
    exit 2
fi

if [ ! -e .venv/created ]; then
    if has "$host_python" torch; then
        echo "Creating .venv on top of the torch in $("$host_python" -c 'import sys; print(sys.prefix)')" >&2
        if has "$host_python" pip; then "$host_python" -m venv --without-pip .venv; else "$host_python" -m venv .venv; fi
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
        # The shipped tables were measured with the Triton and cuBLAS that come with torch 2.11.
        if nvidia-smi -L >/dev/null 2>&1; then venv_install torch==2.11.0; else venv_install torch==2.13.0; fi
    fi
    touch .venv/created
fi

if [ "$(uname)" = Linux ] && ! has .venv/bin/python triton; then
    venv_install triton==3.6.0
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
