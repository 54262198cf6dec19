"""Workloads, the virtual-time fleet, peer rules, live load and reports."""
