"""The S3 dialect of the test origin, and Signature Version 4 written from its specification."""

import calendar
import hashlib
import hmac
import re
import time
from email.utils import formatdate
from urllib.parse import quote, unquote
from xml.sax.saxutils import escape

from tests.support.messages import Reply

ACCESS_KEY = "rangefetch-test"
SECRET_KEY = "rangefetch-test-secret"
REGION = "us-east-1"

_XML = '<?xml version="1.0" encoding="UTF-8"?>\n'
_STAMP = "%Y%m%dT%H%M%SZ"


def environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": REGION,
    }


def _tags(**values):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in values.items())


def _xml(status, text, headers=None):
    return Reply(status, {"Content-Type": "application/xml"} | (headers or {}), (_XML + text).encode())


def error(status, code, message=None, headers=None, **details):
    return _xml(status, f"<Error>{_tags(Code=code, Message=message or code, **details)}</Error>", headers)


def bucket_reply(origin, request):
    """HeadBucket, GetBucketLocation and ListObjectsV2."""
    bucket, query = request.key.rstrip("/"), request.query
    keys = [key.partition("/")[2] for key in origin.keys() if key.startswith(f"{bucket}/")]  # noqa: SIM118
    if not keys:
        return error(404, "NoSuchBucket")
    if "location" in query:
        return _xml(200, "<LocationConstraint/>")
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    after = bytes.fromhex(query.get("continuation-token", "")).decode() or query.get("start-after", "")
    is_folder = {}
    for key in keys:
        if key.startswith(prefix):
            cut = key.find(delimiter, len(prefix)) if delimiter else -1
            is_folder[key if cut < 0 else key[: cut + len(delimiter)]] = cut >= 0
    names = sorted(name for name in is_folder if name > after)
    page = names[: min(int(query.get("max-keys", 1000)), origin.page_size)]
    more = 0 < len(page) < len(names)
    encode = quote if query.get("encoding-type") == "url" else str
    text = _tags(Name=bucket, Prefix=encode(prefix), KeyCount=len(page), IsTruncated=str(more).lower())
    if encode is quote:
        text += _tags(EncodingType="url")
    if more:
        text += _tags(NextContinuationToken=page[-1].encode().hex())
    for name in page:
        if is_folder[name]:
            text += f"<CommonPrefixes>{_tags(Prefix=encode(name))}</CommonPrefixes>"
        else:
            content = origin.find(f"{bucket}/{name}")
            etag = origin.etag(f"{bucket}/{name}", content)
            entry = _tags(Key=encode(name), LastModified="2025-01-01T00:00:00Z", ETag=etag, Size=len(content))
            text += f"<Contents>{entry}</Contents>"
    return _xml(200, f'<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{text}</ListBucketResult>')


def signature(secret, scope, stamp, method, target, headers, payload):
    """`headers` are the signed ones. Path and query are put in canonical form, as S3 does on arrival."""
    path, _, query = target.partition("?")
    pairs = sorted(
        (quote(unquote(name), safe=""), quote(unquote(value), safe=""))
        for name, _, value in (pair.partition("=") for pair in query.split("&") if pair)
        if name != "X-Amz-Signature"
    )
    canonical = [
        method,
        quote(unquote(path.replace("+", " "))),
        "&".join(map("=".join, pairs)),
        "".join(f"{name}:{headers[name]}\n" for name in sorted(headers)),
        ";".join(sorted(headers)),
        payload,
    ]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for step in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{digest}"]:
        key = hmac.digest(key, step.encode(), "sha256")
    return key.hex()


def sign(method, host, target, body=b""):
    """The headers of a request made with the test keys."""
    stamp, payload = time.strftime(_STAMP, time.gmtime()), hashlib.sha256(body).hexdigest()
    scope = f"{stamp[:8]}/{REGION}/s3/aws4_request"
    headers = {"host": host, "x-amz-content-sha256": payload, "x-amz-date": stamp}
    proof = signature(SECRET_KEY, scope, stamp, method, target, headers, payload)
    fields = f"Credential={ACCESS_KEY}/{scope}, SignedHeaders={';'.join(headers)}, Signature={proof}"
    return headers | {"authorization": f"AWS4-HMAC-SHA256 {fields}"}


def claims(request):
    """What a request says of its signature, whether in the query or in headers. Empty if it is unsigned."""
    found = {name[6:]: value for name, value in request.query.items() if name.startswith("X-Amz-")}
    if "Signature" not in found:
        found = dict(re.findall(r"(\w+)=([^, ]+)", request.headers.get("authorization", "")))
        if "Signature" not in found:
            return {}
        found["Date"] = request.headers.get("x-amz-date")
        found["Security-Token"] = request.headers.get("x-amz-security-token")
    found["Key"], _, found["Scope"] = found["Credential"].partition("/")
    found["Region"] = found["Scope"].split("/")[1]
    return found


def require_signature(region=REGION, skew=0.0, tolerance=900.0):
    """A fault that refuses what S3 would. The origin's clock is `skew` seconds ahead."""

    def fault(request, reply):
        now = time.time() + skew
        date = {"Date": formatdate(now, usegmt=True)}
        reply.headers |= date
        said = claims(request)
        if not said:
            return error(403, "AccessDenied", "Access Denied", date)
        if said["Key"] != ACCESS_KEY:
            return error(403, "InvalidAccessKeyId", headers=date)
        if said["Region"] != region:
            code = "AuthorizationQueryParametersError" if "Expires" in said else "AuthorizationHeaderMalformed"
            message = f"the region '{said['Region']}' is wrong; expecting '{region}'"
            return error(400, code, message, date, Region=region)
        age = now - calendar.timegm(time.strptime(said["Date"], _STAMP))
        if "Expires" not in said:
            if abs(age) > tolerance:
                return error(403, "RequestTimeTooSkewed", headers=date)
        elif age > min(int(said["Expires"]), tolerance):
            return error(403, "AccessDenied", "Request has expired", date)
        elif age < -tolerance:
            return error(403, "AccessDenied", "Request is not valid yet", date)
        headers = {name: request.headers.get(name, "") for name in said["SignedHeaders"].split(";")}
        payload = request.headers.get("x-amz-content-sha256", "UNSIGNED-PAYLOAD")
        if said["Signature"] != signature(
            SECRET_KEY,
            said["Scope"],
            said["Date"],
            request.method,
            re.sub("^http://[^/]*", "", request.target),
            headers,
            payload,
        ):
            return error(403, "SignatureDoesNotMatch", headers=date)

    return fault
