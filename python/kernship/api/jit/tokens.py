"""Finds jitted functions by a string token, since a torch.compile graph cannot hold them."""

import weakref
from collections.abc import Callable
from typing import Any

by_token = weakref.WeakValueDictionary[str, Callable[..., Any]]()
