"""TensorRT's process-wide state: a logger, and the plugin registry with our plugin loaded."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from ..errors import Error, ExecutionError
from ..support import forks, log
from . import plugin
from .release import import_tensorrt

_LOCK = forks.lock()


class Process:
    """Loads the plugin into TensorRT and collects the errors of both. Get it from `process()`."""

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self._listeners: dict[int, list[str]] = {}
        self.logger = self._make_logger()
        path = plugin.libraries().plugin
        self._take_error = ctypes.CDLL(str(path)).ks_tensorrt_take_error
        self._take_error.restype = ctypes.c_char_p
        # The parser implements some ordinary operators with NVIDIA's own plugins.
        trt.init_libnvinfer_plugins(self.logger, "")
        registry = trt.get_plugin_registry()
        find = getattr(registry, "get_creator", None) or registry.get_plugin_creator
        with self.reporting() as failure:
            # Loading fails if the application has registered the plugin itself.
            if registry.load_library(str(path)) is None and find("Op", "1", "kernship") is None:
                raise failure(f"cannot load {path}")

    def _make_logger(self) -> Any:
        trt, listeners = self.trt, self._listeners

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    for errors in [*listeners.values()]:
                        errors.append(message.strip())
                if int(severity) <= int(trt.ILogger.Severity.INFO):
                    log.detail(f"TensorRT: {message}")

        return Logger()

    def plugin_error(self) -> str:
        """Return and clear the plugin's first error on this thread since the last call, or ""."""
        text: bytes = self._take_error()
        return text.decode(errors="replace")

    @contextlib.contextmanager
    def reporting(self) -> Iterator[Any]:
        """Collect the errors that TensorRT logs within the block.

        Yields `failure(summary, *causes)`, which makes an `ExecutionError` from its arguments, the
        plugin's error and the logged errors.
        """
        errors: list[str] = []

        def failure(summary: str, *causes: str) -> Error:
            known = dict.fromkeys(filter(None, (self.plugin_error(), *causes, *errors)))
            return ExecutionError(
                f"TensorRT {summary}: {'; '.join([*known][:4]) or 'it gave no reason'}"
            )

        self.plugin_error()
        self._listeners[id(errors)] = errors
        try:
            yield failure
        finally:
            del self._listeners[id(errors)]


_started = functools.cache(Process)


def process() -> Process:
    with _LOCK:
        return _started(import_tensorrt())
