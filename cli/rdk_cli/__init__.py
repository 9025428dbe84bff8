"""The `rdk` command: parse, call the library, show."""
