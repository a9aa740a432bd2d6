"""Whole runs with constant settings, for tuners that work from outside a run."""
