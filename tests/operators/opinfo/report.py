"""The outcome of a case, and the summary of many."""

import collections
import dataclasses
import json
import re
import shlex

RIGHT = "right"
REFUSED = "refused"  # with a kernship error, at export or by a guard
WRONG = "wrong"
CRASHED = "crashed"  # any other error, a dead process, or no answer in time
OUT_OF_SCOPE = "out of scope"  # such a case still runs if it can, and must not be wrong
SKIPPED = "skipped"  # eager PyTorch gives no reference here, or the sample is too large to emulate
FAILURES = (WRONG, CRASHED)


@dataclasses.dataclass
class Record:
    operator: str
    dtype: str
    index: int
    target: str
    seed: int
    dynamic: bool
    outcome: str = ""
    detail: str = ""
    compared: int = 0  # variants
    seconds: float = 0.0

    @property
    def task(self):
        return self.operator, self.dtype, self.index, self.target

    @property
    def title(self):
        return f"{self.operator} {self.dtype} #{self.index} {self.target}"

    @property
    def command(self):
        """Runs this case again, alone."""
        return (
            f"PYTHONPATH=tests python -m operators.opinfo --ops {shlex.quote(self.operator)} "
            f"--dtypes {self.dtype} --index {self.index} --target {self.target} "
            f"--dynamic {int(self.dynamic)} --seed {self.seed} --jobs 1 --verbose"
        )

    def to_json(self):
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, line):
        return cls(**json.loads(line))


def share_that_ran(records):
    """Of the cases that are in scope and have a reference, the share that gave results."""
    counts = collections.Counter(record.outcome for record in records)
    ran = counts[RIGHT] + counts[WRONG]
    return ran / max(1, ran + counts[REFUSED] + counts[CRASHED])


def _cause(message):
    """A message without what differs from case to case."""
    message = re.sub(r"\S+\.py:\d+:? ?", "", message.partition("\n")[0])
    return re.sub(r"(?<![\w.])-?\d+", "N", message)[:160]


def _grouped(records):
    groups = collections.defaultdict(list)
    for record in records:
        groups[_cause(record.detail)].append(record.operator)
    for cause, operators in sorted(groups.items(), key=lambda group: -len(group[1])):
        names = sorted(set(operators))
        more = f" and {len(names) - 6} more" if len(names) > 6 else ""
        yield f"  {len(operators):5}  {cause}  [{', '.join(names[:6])}{more}]"


def summary(records):
    lines, totals = [], []
    for target in sorted({record.target for record in records}):
        mine = [record for record in records if record.target == target]
        outcomes = (SKIPPED, OUT_OF_SCOPE, REFUSED, CRASHED, WRONG, RIGHT)
        by_outcome = {name: [r for r in mine if r.outcome == name] for name in outcomes}
        for name in (SKIPPED, OUT_OF_SCOPE, REFUSED):
            if by_outcome[name]:
                lines += [f"{target}: {name}", *_grouped(by_outcome[name])]
        for record in sorted(by_outcome[CRASHED] + by_outcome[WRONG], key=lambda r: r.title):
            first_line = record.detail.partition("\n")[0][:400]
            lines += [f"{record.outcome}: {record.title}: {first_line}", f"    {record.command}"]
        counts = ", ".join(f"{len(by_outcome[name])} {name}" for name in reversed(outcomes))
        totals.append(
            f"{target}: {share_that_ran(mine):.1%} ran. {len(mine)} cases of "
            f"{len({r.operator for r in mine})} operators: {counts}. "
            f"{sum(r.compared for r in mine)} runs were compared."
        )
    return "\n".join([*lines, "", *totals])
