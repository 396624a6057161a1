"""The control routes behind `rangefetch cache ls|rm|verify`."""

from typing import Any

from rangefetch import urls
from rangefetch.cache import scrub
from rangefetch.cache.cache import SHELVES
from rangefetch.cache.ledger import Stored
from rangefetch.errors import Invalid
from rangefetch.server.call import Call


async def _select(call: Call, body: dict[str, Any]) -> list[Stored]:
    """The cached versions that `prefixes` name, whole path steps only, or all if there are none."""
    engine, texts = call.engine, body.get("prefixes", [])
    if not isinstance(texts, list):
        raise Invalid("'prefixes' in the request's body is malformed")
    for shelf in SHELVES:
        await engine.cache.scan(shelf)
    targets = [engine.origins.targets.resolve(urls.normalize(str(text))) for text in texts]
    keys = {target.key for target in targets}
    return [
        stored
        for stored in engine.cache.ledger.versions.values()
        if stored.allocated
        and (not targets or stored.record.key in keys or any(urls.is_under(stored.record.url, t.url) for t in targets))
    ]


async def ls(call: Call) -> dict[str, Any]:
    ledger = call.engine.cache.ledger
    found = sorted(await _select(call, await call.json()), key=lambda stored: stored.record.url)
    return {
        "objects": [
            {
                "url": stored.record.url,
                "etag": stored.record.etag,
                "size": stored.record.size,
                "on_disk": stored.allocated,
                "pinned": ledger.is_held(stored.record.key),
            }
            for stored in found
        ]
    }


async def rm(call: Call) -> dict[str, Any]:
    engine, removed, freed, pinned = call.engine, 0, 0, 0
    for stored in await _select(call, await call.json()):
        record = stored.record
        if engine.cache.ledger.is_held(record.key):
            pinned += 1
            continue
        removed, freed = removed + 1, freed + stored.allocated
        engine.objects.close_key(record.key)
        engine.cache.forget(record)
        await engine.cache.remove(record)
    return {"removed": removed, "freed": freed, "pinned": pinned}


async def verify(call: Call) -> dict[str, Any]:
    """Checks the versions with these `etags`. The CLI sends a few at a time, so that no call is long."""
    engine, etags = call.engine, (await call.json()).get("etags")
    checked, damaged = 0, []
    for etag in etags if isinstance(etags, list) else ():
        if stored := engine.cache.ledger.versions.get(str(etag)):
            verdict = await scrub.verify(engine.cache, engine.stats, stored)
            checked += verdict.checked
            damaged += [stored.record.url] if verdict.damaged else []
    return {"checked": checked, "damaged": damaged}
