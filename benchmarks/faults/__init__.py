"""Breaks a live fleet under load, one part at a time, and checks what its clients got."""
