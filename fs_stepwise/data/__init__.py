"""Readers for each format, and the division of their samples among clients."""
