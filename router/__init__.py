"""The request path: API, prompt rendering, scheduling and relay."""
