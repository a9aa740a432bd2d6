"""A run from its options to its folder, the same on both back ends."""
