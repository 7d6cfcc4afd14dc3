"""Builds an engine from an export's .onnx file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import UnsupportedError
from ..serving import checksums
from ..support import cache, disk, interrupts, log
from .process import process
from .recipe import EngineRecipe, has_half


def on_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if on_gpu(device) else contextlib.nullcontext()


def build(recipe: EngineRecipe, folder: Path) -> Path:
    """Build the engine into `folder`, and return its file."""
    shared = process()
    trt, name = shared.trt, recipe.manifest.name
    log.status(f"building a TensorRT engine for {name}")
    with on_device(recipe.device), shared.reporting() as failure:
        try:
            builder = trt.Builder(shared.logger)
        except TypeError:  # how the bindings report a null builder
            raise failure("cannot start") from None
        network = builder.create_network(_network_flags(trt, recipe))
        # The network refers to weights that `parser` and `model` own, so both must stay alive until
        # the engine is built.
        parser, model = trt.OnnxParser(network, shared.logger), recipe.model.SerializeToString()
        if not parser.parse(model, str(recipe.path)):
            causes = (str(parser.get_error(i)) for i in range(parser.num_errors))
            raise failure(f"cannot parse {name}", *causes)
        config = _configure(trt, builder, recipe)
        timings = _TimingCache(config, recipe)
        with _progress(trt, config):
            engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise failure(f"cannot build an engine for {name}")
        path = folder / checksums.engine_name(recipe.stem, engine)
        disk.write_bytes(path, engine)
        timings.save()
    return path


def _network_flags(trt: Any, recipe: EngineRecipe) -> int:
    flags = trt.NetworkDefinitionCreationFlag
    return 1 << int(flags.STRONGLY_TYPED if recipe.release.major >= 10 else flags.EXPLICIT_BATCH)


def _configure(trt: Any, builder: Any, recipe: EngineRecipe) -> Any:
    config = builder.create_builder_config()
    if not recipe.tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if recipe.release.major < 10 and has_half(recipe.model.graph):
        config.set_flag(trt.BuilderFlag.FP16)
    if recipe.aliased:
        config.set_preview_feature(trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03, True)
    if recipe.manifest.ranges:
        profile = builder.create_optimization_profile()
        for name, shapes in recipe.manifest.ranges.items():
            try:
                profile.set_shape(name, *map(tuple, shapes))
            except (RuntimeError, TypeError, ValueError):
                raise UnsupportedError(
                    f"TensorRT {recipe.release} cannot take {name} from {shapes[0]} to "
                    f"{shapes[2]}; declare a narrower range"
                ) from None
        config.add_optimization_profile(profile)
    return config


class _TimingCache:
    """TensorRT's kernel timings, cached on disk. All models share them: they are keyed by layer."""

    def __init__(self, config: Any, recipe: EngineRecipe) -> None:
        self._key = recipe.machine
        for data in (cache.TIMINGS.load(self._key) or b"", b""):
            self._cache = config.create_timing_cache(data)
            if self._cache is not None and config.set_timing_cache(self._cache, False):
                return
        self._cache = None

    def save(self) -> None:
        if self._cache is not None:
            timings = self._cache.serialize()
            cache.TIMINGS.store(self._key, timings, "what TensorRT has timed", log.note)


@contextlib.contextmanager
def _progress(trt: Any, config: Any) -> Iterator[None]:
    """Show the build's progress and let Ctrl-C stop it, if this TensorRT has progress monitors."""
    if not hasattr(trt, "IProgressMonitor"):
        yield
        return
    steps, progress = dict[str, int](), log.Progress()

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            steps[phase_name] = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            if not interrupts.is_pending():
                progress(f"{phase_name}: {step + 1} of {steps.get(phase_name)}")
            return not interrupts.is_pending()

        def phase_finish(self, phase_name: str) -> None:
            steps.pop(phase_name, None)

    config.progress_monitor = Monitor()
    # TensorRT would swallow a KeyboardInterrupt that is raised in one of its callbacks.
    with interrupts.deferred():
        yield
        interrupts.check()
