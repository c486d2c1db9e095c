"""Environment variables, read forgivingly."""

import os


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def is_on(name: str) -> bool:
    return text(name).lower() not in ("", "0", "false", "no", "off")


def path_list(name: str) -> list[str]:
    return [entry.strip() for entry in text(name).split(os.pathsep) if entry.strip()]
