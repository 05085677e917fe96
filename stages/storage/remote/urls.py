"""Parsing URLs, and redacting the credentials in them."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import unquote

_SCHEME = re.compile(r"(?:\w+::)*[a-zA-Z][\w+.-]+://")
# The second alternative matches a password that contains an unescaped slash.
_USERINFO = re.compile(r"[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$)).*@")
_HTTP_QUERY_START = re.compile(r"[?#]")
# In other schemes, ? is a wildcard and # is an ordinary character.
_OTHER_QUERY_START = re.compile(r"\?[\w.-]+=")
_URL_IN_TEXT = re.compile(r"[a-zA-Z][\w+.-]+://[^\s'\"]+")
_LONG_QUERY_VALUE = re.compile(r"=([^&]{8,})")
_CREDENTIAL_PARAMETER = re.compile(
    r"x-(amz|goog|oss)-.*|.*(token|signature|secret|password|credentials?)|.*(api|access)[-_]?key([-_]?id)?"
    r"|auth(orization)?|expires|googleaccessid|hmac|jwt|key-pair-id|sig|temp_url_.*",
    re.IGNORECASE,
)
# These short names are credentials only beside a signature, as in an Azure SAS or a CloudFront URL.
_SIGNED_URL_PARAMETER = re.compile(
    r"s([eiprstv]|ip|pr|rt|dd|es|k[a-z]+|[au]oid|cid)|exp|policy", re.IGNORECASE
)
_HTTP_SCHEMES = ("http://", "https://")
_MIN_SECRET_LENGTH = 4


class UrlParts(NamedTuple):
    """The parts of a URL, which give the URL when they are concatenated."""

    scheme: str  # includes the ://
    userinfo: str  # includes the @
    location: str  # the host or bucket, and the path
    query: str  # includes the ?

    @property
    def is_http(self) -> bool:
        return self.scheme.lower() in _HTTP_SCHEMES

    @property
    def query_string(self) -> str:
        """The query without its ? and without the fragment."""
        return self.query.partition("#")[0].removeprefix("?")

    def make_url(self, location: str) -> str:
        """Return the URL of `location`, with this URL's scheme and credentials."""
        return self.scheme + self.userinfo + location + self.query


def is_url(text: str) -> bool:
    return "://" in text and bool(_SCHEME.match(text))


def split_url(url: str) -> UrlParts:
    protocol, separator, remainder = url.partition("://")
    scheme = protocol + separator
    is_http = scheme.lower() in _HTTP_SCHEMES
    userinfo = ""
    userinfo_match = _USERINFO.match(remainder)
    # In other schemes, a name without a password is a user or a container, and so part of the location.
    if userinfo_match and (is_http or ":" in userinfo_match[0]):
        userinfo = userinfo_match[0]
    remainder = remainder.removeprefix(userinfo)
    query_start = _HTTP_QUERY_START if is_http else _OTHER_QUERY_START
    query_match = query_start.search(remainder)
    if not query_match:
        return UrlParts(scheme, userinfo, remainder, "")
    return UrlParts(scheme, userinfo, remainder[: query_match.start()], remainder[query_match.start() :])


def redact_url(path: str) -> str:
    """Return a URL without its credentials and query. Return a local path unchanged."""
    if not is_url(path):
        return path
    parts = split_url(path)
    return parts.scheme + parts.location


def remove_query_credentials(url: str) -> str:
    """Return the query of `url` without the parameters that change when its credentials are renewed."""
    parameters = [parameter.partition("=") for parameter in split_url(url).query_string.split("&")]
    is_signed = any(name.lower() in ("sig", "signature") for name, _, _ in parameters)

    def is_credential(name: str) -> bool:
        return bool(
            _CREDENTIAL_PARAMETER.fullmatch(name) or (is_signed and _SIGNED_URL_PARAMETER.fullmatch(name))
        )

    return "&".join("".join(parts) for parts in parameters if not is_credential(parts[0]))


def has_credentials(url: str) -> bool:
    """Return whether `url` has a password or a query parameter that is a credential."""
    parts = split_url(url)
    return bool(parts.userinfo) or remove_query_credentials(url) != parts.query_string


def has_url_with_credentials(text: str) -> bool:
    return any(map(has_credentials, _URL_IN_TEXT.findall(text)))


def decode_url(path: str) -> str:
    """Return `redact_url(path)`, percent-decoded if it is HTTP, so that it sorts like a local path."""
    if path[:8].lower().startswith(_HTTP_SCHEMES):
        return unquote(redact_url(path))
    return redact_url(path)


def redact_secrets(message: str, url: str, storage_options: Mapping[str, object]) -> str:
    """Return a library's error `message` without the credentials in `url` and `storage_options`."""
    parts = split_url(url)
    userinfo = parts.userinfo.removesuffix("@")
    password = userinfo.partition(":")[2]
    url_secrets = [userinfo, password, parts.query[1:], *_LONG_QUERY_VALUE.findall(parts.query)]
    secrets = [*url_secrets, *map(unquote, url_secrets), *_iter_option_secrets(storage_options)]
    message = _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), message)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            escaped_secret = repr(secret)[1:-1]
            message = message.replace(secret, "***").replace(escaped_secret, "***")
    return message


def _iter_option_secrets(value: object) -> Iterator[str]:
    """Yield every string in `value`, except for URLs that have no credentials."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for child in value:
            yield from _iter_option_secrets(child)
    elif isinstance(value, bytes):
        yield value.decode("latin-1")
    elif isinstance(value, str) and (not is_url(value) or redact_url(value) != value):
        yield value
