"""The scheduling core. It has no I/O and no clock: time is an argument."""
