"""Limits the work of tracing every path, and names the line that causes too much of it.

The limits are counts, so an export that fits on one machine fits on all. A *step* is one launch or
one PyTorch call of the user's code.
"""

import collections
from dataclasses import dataclass

from ..errors import ArgumentError, Error, Site, refusal
from ..support import settings

DEFAULT_PATHS = 128
DEFAULT_STEPS = 100_000
_OTHER_LINES_SHOWN = 3


@dataclass
class _LineTally:
    """The paths that branch off at one line of the user's code."""

    waiting: int = 0  # found, but not yet traced
    shared_steps: int = 0  # the steps that the waiting paths take before they branch off
    traced: int = 0  # including a path that is being traced
    traced_steps: int = 0

    @property
    def expected_steps(self) -> int:
        """The steps of the waiting paths, if they are as long as the traced ones on average."""
        return max(self.shared_steps, self.waiting * self.traced_steps // max(self.traced, 1))


class Budget:
    """Counts the paths and steps of one export as they are found.

    Paths count before they are traced, so that a hopeless export stops near its start.
    """

    def __init__(self) -> None:
        self.max_paths = _limit("MAX_PATHS", DEFAULT_PATHS)
        self.max_steps = _limit("MAX_STEPS", DEFAULT_STEPS)
        # How many values a size may take where the code needs it as a plain number.
        self.max_values = max(self.max_paths, DEFAULT_PATHS) // 2
        self._lines = collections.defaultdict[Site, _LineTally](_LineTally)
        self._current = _LineTally()  # the first path branches off nowhere
        self._paths, self._steps = 1, 0

    def found(self, site: Site, shared_steps: int) -> None:
        """Count a path that branches off at `site`, after `shared_steps` steps."""
        self._paths += 1
        self._lines[site].waiting += 1
        self._lines[site].shared_steps += shared_steps

    def begin(self, site: Site, shared_steps: int) -> None:
        """Note that a path, which was given to `found`, is now being traced."""
        self._current = self._lines[site]
        self._current.waiting -= 1
        self._current.shared_steps -= shared_steps
        self._current.traced += 1

    def step(self) -> None:
        """Count a step of the path that is being traced."""
        self._steps += 1
        self._current.traced_steps += 1

    def check(self) -> None:
        """Refuse the export if it is over a limit. Code with one path may be of any length."""
        if self._paths > self.max_paths:
            raise self._refusal(
                f"the code takes over {self.max_paths} different paths across the declared sizes",
                "KERNSHIP_MAX_PATHS",
            )
        expected = self._steps + sum(line.expected_steps for line in self._lines.values())
        if self._paths > 1 and expected > self.max_steps:
            raise self._refusal(
                f"the code takes {self._paths} paths or more across the declared sizes, and "
                f"tracing them would take over {self.max_steps} launches and PyTorch calls",
                "KERNSHIP_MAX_STEPS",
            )

    def _refusal(self, problem: str, variable: str) -> Error:
        splits = collections.Counter({s: n.waiting + n.traced for s, n in self._lines.items()})
        worst, *others = (site for site, _ in splits.most_common(1 + _OTHER_LINES_SHOWN))
        also = f", followed by {', '.join(site.short for site in others)}" if others else ""
        return refusal(
            f"{problem}. This line adds the most paths{also}. Narrow the ranges, "
            f"move the loop or branch into a kernel, or raise {variable}",
            worst,
        )


def _limit(name: str, default: int) -> int:
    text = settings.setting(name) or str(default)
    try:
        limit = int(text)
    except ValueError:
        limit = 0
    if limit < 1:
        raise refusal(
            f"KERNSHIP_{name} must be a positive integer, got {text!r}", kind=ArgumentError
        )
    return limit
