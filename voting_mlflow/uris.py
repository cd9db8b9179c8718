"""Classification of URIs, and redaction of their credentials for logs and messages."""

import re
from pathlib import Path
from urllib.parse import unquote

_QUERY_PATTERN = re.compile(r"(://[^\s?]*)\?[^\s)'\"]*")
# Matches up to the authority's last @. A password may contain a slash, but host:5000/a@b has no password.
_USERINFO_PATTERN = re.compile(r"(\w+://)(?:[^\s/:@]*:(?!\d+/)\S*|[^\s/]*)@")
_AZURE_SCHEMES = ("abfs://", "abfss://", "wasb://", "wasbs://")  # their userinfo is a container name
_DATABASE_URL_PATTERN = re.compile(
    r"\s*(jdbc:|(postgres(ql)?|sqlite|mysql|mariadb|mssql|oracle|duckdb|snowflake|redshift|trino)(\+\w+)?:/)", re.I
)
# Any other parameter of a database URL may be a secret.
_PUBLIC_PARAMETERS = {"host", "port", "user", "dbname", "service", "options", "sslmode", "charset", "driver"}


def redact_credentials(text: str) -> str:
    """Return `text` without the userinfo and query string of any URI. Signed URLs have a token in the query."""
    # A password may contain ?, so remove such userinfo before it is mistaken for a query string.
    text = re.sub(r"(?<=://)[^\s/:@]*:[^\s/@=]*\?[^\s/@=]*@", "", text)
    return _USERINFO_PATTERN.sub(
        lambda match: match[0] if match[1] in _AZURE_SCHEMES else match[1], _QUERY_PATTERN.sub(r"\1", text)
    )


def is_http_url(uri: str) -> bool:
    """Return whether `uri` is an HTTP(S) URL outside an MLflow artifact server.

    MLflow treats every HTTP(S) URL as an artifact server's.
    """
    return uri.lower().startswith(("http://", "https://")) and "/mlflow-artifacts/" not in uri


def is_uri(text: str) -> bool:
    """Return whether `text` starts with a URI scheme. A Windows drive letter is not a scheme."""
    return re.match(r"[A-Za-z][\w+.-]+:/", text) is not None


def get_sqlite_path(uri: str) -> Path | None:
    """Return the database file of a SQLite `uri`, or None for an in-memory database or another backend."""
    if not uri.startswith("sqlite:///") or ":memory:" in uri:
        return None
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0]))


def is_database_url(data: object) -> bool:
    """Return whether `data` is a URL with the scheme of a well-known database."""
    return isinstance(data, str) and _DATABASE_URL_PATTERN.match(data) is not None


def split_database_url(url: str) -> tuple[str, str | None]:
    """Return `url` without the password in its userinfo, and that password, which need not be percent-encoded."""
    scheme, separator, remainder = url.strip().partition("://")
    # In host:5432/db?user=a@b, the @ belongs to the query string.
    if re.match(r"[^/:@]*(:\d+)?(/|\?\w+=)", remainder) or not (
        match := re.match(r"([^/:]*):(.*?)@(?=[^@]*(?:\?\w+=|$))", remainder, re.DOTALL)
    ):
        return url.strip(), None
    return f"{scheme}{separator}{match[1]}@{remainder[match.end() :]}", unquote(match[2])


def redact_database_url(url: str) -> str:
    """Return `url` without its password and any parameter that may be a secret. It keeps the user name."""
    if path := get_sqlite_path(url):
        return f"sqlite:///{path.expanduser().absolute()}"
    address, _, query_string = split_database_url(url)[0].partition("?")
    if not re.fullmatch(r"[\w+]+://([^/:]*@)?([\w.%-]*|\[[\w:]+\])(:\d+)?(/[^@;=]*)?", address):
        return f"{address.partition(':')[0]}://..."  # malformed, so any part may be the password
    parameters = [item for item in query_string.split("&") if item.partition("=")[0] in _PUBLIC_PARAMETERS]
    return f"{address}?{'&'.join(parameters)}" if parameters else address


def redact_data_source(data: str) -> str:
    """Return the path, artifact URI or database URL `data` without its credentials."""
    return redact_database_url(data) if is_database_url(data) else redact_credentials(data)


def has_credentials(text: str) -> bool:
    """Return whether `text` contains a URI that cannot be logged in full."""
    if is_database_url(text):
        return not get_sqlite_path(text) and redact_database_url(text) != text
    return redact_credentials(text) != text


def describe_data_source(data: object) -> str:
    """Return a description of `data` that is safe to log: an absolute path, a redacted URI or "a DataFrame"."""
    if not isinstance(data, str):
        return "a DataFrame"
    is_remote = is_uri(data) or is_database_url(data)
    return redact_data_source(data) if is_remote else str(Path(data).expanduser().absolute())
