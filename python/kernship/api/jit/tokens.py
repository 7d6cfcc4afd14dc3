"""Finds jitted functions by a string token, since a torch.compile graph cannot hold them."""

import weakref
from typing import Any

by_token = weakref.WeakValueDictionary[str, Any]()
