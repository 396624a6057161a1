"""The daemon's own routes, and the limits of their requests. `urls.py` has the routes of objects."""

HEALTHY = "/-/healthy"
READY = "/-/ready"
METRICS = "/metrics"

# Other services' dialects. No source can have these names.
HUB = "/-/hub"
GCS = "/-/gcs"

# The control routes need the socket or the token.
CONTROL = "/-/"
HELLO = "/-/hello"
STATUS = "/-/status"
DIFFERENCES = "/-/differences"
WAITS = "/-/waits"
RUNS = "/-/runs"
SETTINGS = "/-/settings"
RELOAD = "/-/reload"
VERSIONS = "/-/versions"
VERIFY = "/-/verify"
DISCARD = "/-/discard"
READ = "/-/read"
HITS = "/-/hits"
LIST = "/-/list"
INDEXES = "/-/indexes"
JOBS = "/-/jobs"
UNPIN = "/-/unpin"
CACHE_LS = "/-/cache-ls"
CACHE_RM = "/-/cache-rm"
CACHE_VERIFY = "/-/cache-verify"

MAX_VERSIONS = 256
MAX_BATCH_RANGES = 1024
MAX_BATCH_RANGE = 256 * 1024
MAX_AHEAD = 16 * 1024 * 1024
MAX_CONTROL_BODY = 32 * 1024 * 1024
MAX_INDEX = 900 * 1024 * 1024
"""Of a tar, for about 80 million members. SQLite keeps no value of over a billion bytes."""
MAX_HOP = 8 * 1024 * 1024
"""The most that a child may ask of its parent at once."""
