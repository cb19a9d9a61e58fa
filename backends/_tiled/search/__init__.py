"""Finds the tiles to visit on the device, at each call: for functions, picks and new layouts."""
