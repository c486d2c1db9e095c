"""An engine patches torch as it is imported, so its checks, in `inside`, run in a process of their own."""

import importlib.machinery
import os
import subprocess
import sys
from pathlib import Path

import pytest

INSIDE = Path(__file__).parent / "inside"
FOLDERS = [os.path.abspath(each) for each in os.environ.get("ENGINES_PATH", "").split(os.pathsep) if each]
# Otherwise the engines would report their use, and look for a route to the internet to learn their own address.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1",
}  # fmt: skip


@pytest.fixture
def python_with(tmp_path):
    """Runs Python where an engine can be imported, and gives its output."""

    def run(engine, *arguments, **variables):
        if not importlib.machinery.PathFinder.find_spec(engine, FOLDERS + sys.path):
            pytest.skip(f"needs {engine}: install it, or run scripts/install-engines and set ENGINES_PATH")
        paths = os.pathsep.join([str(INSIDE), *FOLDERS, *filter(None, [os.environ.get("PYTHONPATH")])])
        caches = dict.fromkeys(("VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR"), str(tmp_path / "cache"))
        environment = os.environ | OFFLINE | caches | {"PYTHONPATH": paths} | variables
        command = sys.executable, *map(str, arguments)
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-8000:]
        return done.stdout

    return run


@pytest.fixture
def run_checks(python_with, tmp_path):
    def run(engine, marks, **variables):
        options = "-q", "--confcutdir", INSIDE, "--basetemp", tmp_path / "checks", "-p", "no:cacheprovider", "-m", marks
        output = python_with(engine, "-m", "pytest", *options, INSIDE / f"{engine}_layers.py", **variables)
        assert " passed" in output and " skipped" not in output

    return run
