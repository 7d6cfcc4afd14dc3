"""Adds the TensorRT plugin and an engine to an export."""

import contextlib
import importlib.util
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from .. import emulation
from ..errors import Error, located
from ..runtime.tensors import arch_of, device_of
from ..support import log
from ..tensorrt import plugin
from ..tensorrt.release import check_api, installed


class TensorRTExport:
    """The TensorRT steps of one `kernship.compile` call. `wanted` says whether they will run.

    The constructor raises if TensorRT cannot be used, so that no export work is wasted. If the user
    did not name the back ends, TensorRT is optional, and each error is only logged as a note.
    """

    def __init__(self, backends: Sequence[str] | None, plugin_api: str | None) -> None:
        self._required, self.wanted = backends is not None, False
        self.plugin_api = "auto" if plugin_api is None else plugin_api
        check_api(self.plugin_api, "plugin_api")
        if "tensorrt" in backends if backends else importlib.util.find_spec("tensorrt"):
            with self._attempt():
                installed().choose_api(self.plugin_api)
                plugin.libraries()
                self.wanted = True

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """Pass on an error from the block if TensorRT is required, and otherwise log it."""
        try:
            yield
        except Error as error:
            if self._required:
                raise located(error) from None
            log.note(f"there will be no TensorRT engine: {error}")

    def complete(self, path: Path) -> None:
        """Put the plugin and an engine beside the .onnx file."""
        if not self.wanted:
            return
        from ..serving import bundle  # these import ONNX, which a native export does without
        from ..tensorrt import builder
        from ..tensorrt.recipe import EngineRecipe, check_types

        with self._attempt():
            model, manifest = bundle.read(path)
            check_types(model, manifest, installed())
            for library in plugin.libraries():
                shutil.copy(library, path.parent)
            has_gpu = torch.cuda.is_available()
            arch = emulation.active_arch() or (has_gpu and arch_of(device_of([], [])))
            if f"sm_{arch}" in manifest.archs:
                builder.build(EngineRecipe(path, device_of([], [])), path.parent)
            else:
                log.note("no GPU of these archs is at hand; the first run builds the engine")
