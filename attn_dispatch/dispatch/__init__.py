"""Choosing a backend for a call: eligibility, measuring, checking and remembering."""
