"""The checks of the settings that need files or the system's databases."""

import ssl

from rangefetch.config import Settings
from rangefetch.errors import Invalid
from rangefetch.origin.http.dialer import Dialer
from rangefetch.server.listeners import group_id


def listener_context(settings: Settings) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert or "", settings.tls_key, password=lambda: b"")
    except OSError as error:
        why = (
            "they are not a PEM certificate and its unencrypted key"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise Invalid(f"cannot load --tls-cert {settings.tls_cert} and --tls-key {settings.tls_key}: {why}") from None
    return context


def validate(settings: Settings) -> tuple[ssl.SSLContext | None, Dialer]:
    """Raises Invalid. Returns what it has loaded: the TLS listener's certificate, and the trusted authorities."""
    group_id(settings.group)
    return listener_context(settings) if settings.tls_cert else None, Dialer(settings.ca_file)
