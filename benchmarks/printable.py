"""Keeps text from files and servers from acting on a terminal."""


def printable(text: str) -> str:
    """With escapes written out for what a terminal would act on, or would not show."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
