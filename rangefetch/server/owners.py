"""Who may change, empty or end a pin or a job: its owner, the daemon's user, and root."""

import os
from dataclasses import dataclass

from rangefetch.cache.record import Record
from rangefetch.forbidden import Forbidden
from rangefetch.prefetch.jobs import Jobs
from rangefetch.prefetch.parts import JobParts
from rangefetch.server.callers import name_of
from rangefetch.stats import Caller


@dataclass(frozen=True)
class User:
    name: str
    caller: Caller

    def has_right(self, owner: str) -> bool:
        """`owner` is empty for a pin or a job from a release that stored none."""
        uid = self.caller.uid
        is_unknown = uid is None and not self.caller.address  # Only the socket's permissions can decide, as on macOS.
        return is_unknown or uid in (0, os.geteuid()) or owner in (self.name, f"uid {uid}")

    def require_right_to(self, what: str, owner: str, advice: str = "") -> None:
        if not self.has_right(owner):
            rule = "Only its owner, the daemon's user or root may change or end it."
            raise Forbidden(f"{what} belongs to {owner or 'the daemon'}. {rule} {advice}".rstrip(), "owner")

    def require_right_to_pin(self, jobs: Jobs, name: object, advice: str = "") -> None:
        if isinstance(name, str) and (owner := jobs.owner_of_pin(name)) is not None:
            self.require_right_to(f"the pin '{name}'", owner, advice)


async def user_of(caller: Caller) -> User:
    return User(await name_of(caller), caller)


async def may_empty(jobs: JobParts, record: Record, caller: Caller) -> bool:
    """A wrong digest in one user's list must not drop the pages that another user's job holds."""
    owners = jobs.owners_holding(record)
    if caller.job:
        return owners <= {jobs.owner_of(caller.job)}
    return not owners or all(map((await user_of(caller)).has_right, owners))
