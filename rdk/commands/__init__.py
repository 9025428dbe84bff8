"""One file for each public call. Nothing else in the package imports these."""
