"""Optimisers that start, pause and resume trials of constant settings. They run in every mode."""

from fs_stepwise.optimisers.base import Optimiser, Problem, Search, Trial

__all__ = ["Optimiser", "Problem", "Search", "Trial"]
