"""Where the package's native libraries are installed."""

from pathlib import Path

from .. import _native

LIB_DIR = Path(_native.__file__).parent / "lib"
RUNTIME_LIBRARY = LIB_DIR / "libkernship.so"
ONNXRUNTIME_LIBRARY = LIB_DIR / "libkernship_onnxruntime.so"
