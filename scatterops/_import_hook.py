"""Imports one of our modules once another has been imported, without importing that one."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


class _Watcher:
    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self.name, self.then, self.is_looking = name, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.is_looking:
            return None
        self.is_looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_looking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then(module: Any) -> None:
                execute(module)
                if module.__name__ == self.name:
                    self.then()

            spec.loader.exec_module = execute_then
        return spec


def after_import(name: str, ours: str) -> None:
    def then() -> None:
        with contextlib.suppress(ImportError):  # A version that we cannot use is reported when its first array comes.
            importlib.import_module(ours)

    if sys.modules.get(name) is not None:
        then()
    else:
        sys.meta_path.insert(0, _Watcher(name, then))
