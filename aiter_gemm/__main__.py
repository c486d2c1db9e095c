"""`python -m aiter_gemm` is the `aiter-gemm` command."""

from .tuner.cli.app import main  # type: ignore[import-not-found]  # It lies beside the package until installed.

if __name__ == "__main__":
    main()
