"""The parts with which `shortcut_proof` compares the code's path for compilers with its plain ones.

`answers` and `plain_path` steer a trace along either kind of path. The other modules give a trace's
tensors a form that can be compared, starting with `values`.
"""
