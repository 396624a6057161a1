"""All that client, daemon and parent agree on. It imports nothing heavier than xxhash."""

NUMBER = 2
"""Raise it with any change to the control routes, their messages, or what a child and its parent send."""
UNNUMBERED = 1
"""That of a program that sends no number."""


def mismatch(their_number: object, them: str, us: str) -> str:
    """Which side to upgrade, or "" if the two can talk."""
    theirs = int(text) if (text := str(their_number)).isascii() and text.isdigit() and len(text) < 9 else UNNUMBERED
    if theirs == NUMBER:
        return ""
    older = them if theirs < NUMBER else us
    return f"{them} speaks rangefetch's protocol {theirs}, and {us} protocol {NUMBER}. Upgrade and restart {older}."
