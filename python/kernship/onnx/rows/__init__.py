"""Proves that requests may share a batch: each row's result is what that row would get alone.

`operators` says where each known operator puts the rows, `flow` follows them through one trace, and
`proof` compares the traces. Whatever these do not know counts as mixing the rows.
"""
