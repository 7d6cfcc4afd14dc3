"""The Triton front end."""

from .hooks import Session, interpreted_launches
from .transfers import copy_request, fill_request

__all__ = ["Session", "copy_request", "fill_request", "interpreted_launches"]
