"""What RDK keeps on disk: bundles, records and fingerprints. Only this folder knows file names."""
