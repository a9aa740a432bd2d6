"""Policies decide from feedback what to try next."""
