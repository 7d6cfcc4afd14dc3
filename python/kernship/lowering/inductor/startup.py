"""Imports Inductor, and puts off the part of its setup that we do not need."""

import functools
import importlib
import threading
from typing import Any

from torch._inductor.codegen.common import KernelTemplate

from ...support.patching import Chosen, Patches


def import_inductor() -> None:
    """Inductor would compile dozens of kernel templates. Each now waits for its first use."""
    compile_template = KernelTemplate._template_from_string

    def when_used(source: str) -> Any:
        return Chosen(functools.cache(functools.partial(compile_template, source)))

    with Patches(threading.get_ident()) as patches:
        patches.set_confined(KernelTemplate, "_template_from_string", when_used)
        for name in ("lowering", "fx_passes.post_grad"):
            importlib.import_module(f"torch._inductor.{name}")
