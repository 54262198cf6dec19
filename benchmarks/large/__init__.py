"""The router at scale: a large fleet, many streams, and a long run."""
