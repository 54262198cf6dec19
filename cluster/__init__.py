"""Configuration, the `warmroute` command and the Ray Serve application."""
