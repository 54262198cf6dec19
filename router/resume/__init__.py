"""Continues a stream on another engine. All of it works on the engines' own format, so the dialects
see one unbroken reply."""
