"""Text that is safe to show: whatever a message holds, the terminal only ever gets characters."""


def printable(text: str) -> str:
    """One line, with control characters spelt out as Python writes them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
