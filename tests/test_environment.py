"""Which torch `scripts/environment.sh` installs, with stand-ins for `nvidia-smi` and pip."""

import re
import subprocess

import pytest

from support import ROOT

# Each release's major version of CUDA, newest first. The first is one that does not exist yet.
STAND_INS = r"""
set -euo pipefail
nvidia-smi() { [ -n "$DRIVER" ] && echo "| NVIDIA-SMI 580.1   Driver Version: 580.1   CUDA Version: $DRIVER |"; }
venv_install() {
    case $1 in *'<2.11') found='12 2.10' ;; *'<2.30') found='13 2.16' ;; *) found='14 2.30' ;; esac
    printf '#!/bin/sh\necho %s\n' "$found" > .venv/bin/python
    chmod +x .venv/bin/python
    echo "${found#* }"
}
"""


@pytest.mark.parametrize(
    ("driver", "installed"), [("", "2.30"), ("14.0", "2.30"), ("13.0", "2.30 2.16"), ("12.8", "2.10"), ("11.8", "")]
)
def test_the_newest_that_the_driver_can_run(tmp_path, driver, installed):
    function = re.search(r"^install_torch.*?^}", (ROOT / "scripts/environment.sh").read_text(), re.S | re.M)[0]
    (tmp_path / ".venv/bin").mkdir(parents=True)
    script = f"DRIVER={driver}\n{STAND_INS}\n{function}\ninstall_torch"
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.split(), done.returncode) == (installed.split(), 0 if installed else 2), done.stderr
