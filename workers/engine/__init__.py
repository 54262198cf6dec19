"""The built-in engine, which speaks vLLM's wire formats."""
