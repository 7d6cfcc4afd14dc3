"""Rewords the advice in an error for someone who is at the command line."""

# Each phrase of a message that speaks of Python's arguments, and the same in terms of flags.
IN_FLAGS = {
    "pass archs, such as archs=['sm_80', 'sm_90']": "pass --arch, such as --arch sm_80,sm_90",
    "use `with kernship.emulate():`": "pass --emulate",
    "under kernship.emulate()": "with --emulate",
    "Give it another name, or pass name=": "Give it another name, or pass --name ",
    "with kernship.compile": "by giving --out a folder",
}


def for_command_line(text: str) -> str:
    for python, flags in IN_FLAGS.items():
        text = text.replace(python, flags)
    return text
