"""The text of a table in the docs."""


def markdown(table: list[list[str]]) -> str:
    """The first line is the header."""
    lines = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
