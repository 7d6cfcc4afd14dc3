"""What an exception from a module, a baseline or the GPU means for a run."""

import re
import traceback

import torch

from ...errors import Error, is_user_file
from ...support import log
from . import data

_MAX_LENGTH = 500


def describe(failure: BaseException) -> str:
    """The exception in one line, with the innermost place in the user's code that it came from."""
    log.detail("".join(traceback.format_exception(failure)))
    text = " ".join(str(failure).split())
    text = text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}..."
    if isinstance(failure, Error):
        return text
    frames = [f for f in traceback.extract_tb(failure.__traceback__) if is_user_file(f.filename)]
    where = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    return where + type(failure).__name__ + (f": {text}" if text else "")


def is_out_of_memory(description: str) -> bool:
    return bool(re.search(r"out.?of.?memory|ALLOC_FAILED", description, re.IGNORECASE))


def context_is_lost() -> bool:
    """Whether a fault such as a bad address has made every CUDA call in this process fail."""
    try:
        if data.has_used_gpu():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
