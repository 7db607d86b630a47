"""Errors, options, variables and their states, and cases."""
