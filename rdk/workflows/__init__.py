"""The commands that make, convert and check files, as library calls."""
