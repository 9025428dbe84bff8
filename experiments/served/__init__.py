"""Stock against `auto` over HTTP, in an engine with its own wheels and its default back ends."""
