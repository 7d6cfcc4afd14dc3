"""The Triton front end."""

from ...lowering.copy_kernels import copy_request, fill_request
from .hooks import Session, answer_queries, interpreted_launches
from .internals import compiler_key

__all__ = [
    "Session",
    "answer_queries",
    "compiler_key",
    "copy_request",
    "fill_request",
    "interpreted_launches",
]
