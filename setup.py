"""Installs the top-level `configs` and `tuner` folders inside the one package, `aiter_gemm`."""

from setuptools import find_packages, setup

MOUNTED = {"aiter_gemm.configs": "configs", "aiter_gemm.tuner": "tuner"}
TUNER_PARTS = [f"aiter_gemm.tuner.{name}" for name in find_packages("tuner")]

setup(
    packages=[*find_packages(include=["aiter_gemm", "aiter_gemm.*"]), *MOUNTED, *TUNER_PARTS],
    package_dir={"aiter_gemm": "aiter_gemm", **MOUNTED},
    package_data={
        "aiter_gemm": ["py.typed"],
        "aiter_gemm.configs": ["costs/*.json", "suites/*.csv", "tables/*.csv"],
        "aiter_gemm.tuner.report": ["templates/*"],
    },
    include_package_data=False,
)
