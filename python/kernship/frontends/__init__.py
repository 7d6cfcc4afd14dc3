"""Front ends, which turn each kernel language's launches into a form that capture can use.

A front end watches its language's launches during a trace, and reports each one with
`launches.record`. The trace keeps it as a `LaunchRequest`, which is later compiled into
`Alternative`s: binaries with their parameters, each guarded by the conditions that it needs. A
request refers to tensors only by number (see `cases.Slots`), so equal launches in different layers
or traces compare equal.

Most front ends intercept their language's functions (see `plugins`). One whose launches already
pass through kernship's own code, as `ks.cuda`'s do, gets the trace from `current_recorder`.
"""
