"""Finds what is broken on a machine, and says how to mend it."""
