"""The main step of a build: run the models over text, then fit and measure the heads."""
