"""A refusal by the daemon's own access rules, as opposed to an origin's."""

from typing import Literal

from rangefetch.errors import Denied

Rule = Literal["allow", "user", "owner", "token", "control", "host", "web_page", "listener", "source"]


class Forbidden(Denied):
    def __init__(self, message: str, rule: Rule = "allow") -> None:
        super().__init__(message)
        self.rule = rule
