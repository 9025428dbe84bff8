"""The boosted head: the sketch, with restored rows and with the request's own context."""
