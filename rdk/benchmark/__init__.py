"""`rdk bench`: throughput and accept length in real SGLang."""
