"""Workloads, the virtual-time fleet, peer rules, live load and reports."""

# The benchmarks that start their own engines load only its tokenizer.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
