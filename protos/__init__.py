"""The contract between processes: heartbeat messages and the block digest."""
