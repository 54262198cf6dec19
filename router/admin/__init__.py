"""The calls by which an operator steers the fleet. docs/leases.md lists them."""
