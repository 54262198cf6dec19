"""Finds, offline, why the requests in a log missed the cache. docs/explain.md has the method."""
