"""Engines and the agents that report on them."""
