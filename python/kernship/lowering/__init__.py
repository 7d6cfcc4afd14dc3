"""Turns the events of a trace into steps that the runtime can execute."""
