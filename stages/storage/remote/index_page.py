"""Reading the HTML pages with which a web server lists a directory."""

import re
from collections import deque
from dataclasses import dataclass
from html.parser import HTMLParser
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from stages.storage.remote.client import Client
from stages.storage.remote.remote_file import RemoteFile
from stages.storage.remote.urls import redact_url, split_url

_MAX_PAGE_BYTES = 256 * 2**20
_MAX_PAGE_COUNT = 10_000
_PAGINATION_TEXT = re.compile(r"\W*(?:next|more|older)(?: page| results| files)?\W*|[>»›→]+", re.IGNORECASE)  # noqa: RUF001
_PAGINATION_PARAMETER = re.compile(
    r"(?:^|[&;])(?:p|page|offset|start|skip|after|marker|cursor|(?:continuation|page|next)[_-]?token)=",
    re.IGNORECASE,
)


@dataclass
class _Link:
    target: str
    is_next_page: bool = False
    text: str = ""


async def read_index(client: Client, directory_url: str) -> set[str]:
    """Return the percent-encoded names of the directory's entries. A subdirectory's name ends in a slash."""
    base_url = redact_url(directory_url)
    names: set[str] = set()
    known_urls = {base_url}
    unread_urls = deque([base_url])
    while unread_urls:
        page_url = unread_urls.popleft()
        for link in await _read_links(client, directory_url, page_url):
            url = urldefrag(urljoin(page_url, link.target)).url
            if _is_pagination_link(link, url, base_url):
                if url not in known_urls:
                    known_urls.add(url)
                    unread_urls.append(url)
            elif name := _get_entry_name(link, url, base_url):
                names.add(name)
        if len(known_urls) > _MAX_PAGE_COUNT:
            raise ValueError(
                f"the index of {base_url!r} has more than {_MAX_PAGE_COUNT:,} pages: pass a list of the URLs"
            )
    return names


async def _read_links(client: Client, directory_url: str, page_url: str) -> list[_Link]:
    """Return the links on the page `page_url`, which is requested with the credentials of `directory_url`."""
    directory = split_url(directory_url)
    page = split_url(page_url)
    is_first_page = page_url == redact_url(directory_url)
    if urlsplit(page_url).netloc.lower() != directory.location.partition("/")[0].lower():
        raise ValueError(
            f"the index of {redact_url(directory_url)!r} continues on another server: pass a list of the URLs"
        )
    query = _merge_queries(directory.query, page.query)
    file = RemoteFile(client, directory._replace(query=query).make_url(page.location))
    try:
        content = await file.read_all(_MAX_PAGE_BYTES)
    except FileNotFoundError as error:
        if is_first_page:
            raise
        raise OSError(f"a page of the index is missing: {error}") from None
    parser = _LinkParser()
    parser.feed(content.decode("utf-8", "replace"))
    if parser.has_password_field and not any(map(_shows_own_name, parser.links)):
        raise PermissionError(
            f"{redact_url(page_url)}: the server sent a login page instead of an index page: "
            'pass credentials in the URL, or in storage_options={"headers": ...}'
        )
    if file.next_page_link:
        parser.links.append(_Link(file.next_page_link, is_next_page=True))
    return parser.links


def _merge_queries(directory_query: str, page_query: str) -> str:
    if not page_query:
        return directory_query
    parameters = f"{directory_query[1:]}&{page_query[1:]}".split("&")
    parameters_by_name = {parameter.partition("=")[0]: parameter for parameter in parameters if parameter}
    return "?" + "&".join(parameters_by_name.values())


def _is_pagination_link(link: _Link, url: str, base_url: str) -> bool:
    if link.is_next_page:
        return True
    location, _, query = url.partition("?")
    if query and unquote(location).rstrip("/") == unquote(base_url).rstrip("/"):
        is_page_label = link.text.isdecimal() or _PAGINATION_TEXT.fullmatch(link.text)
        return bool(is_page_label or _PAGINATION_PARAMETER.search(query))
    is_descendant = unquote(url).startswith(unquote(base_url))
    return is_descendant and bool(_PAGINATION_TEXT.fullmatch(link.text)) and not _shows_own_name(link)


def _shows_own_name(link: _Link) -> bool:
    """Return whether the link's text is the name of its target, as it is for an entry."""
    name = unquote(urlsplit(link.target).path).rstrip("/").rpartition("/")[2]
    return bool(name) and name == link.text.rstrip("/")


def _get_entry_name(link: _Link, url: str, base_url: str) -> str | None:
    """Return the name of the entry of the directory `base_url` that `link` refers to, if it refers to one."""
    if ("?" in link.target or "#" in link.target) and not _shows_own_name(link):
        return None
    location = url.partition("?")[0]
    if not unquote(location).startswith(unquote(base_url)):
        return None
    name = "/".join(location.split("/")[base_url.count("/") :])
    if "/" in unquote(name).removesuffix("/"):
        return None
    # Some servers put a directory's trailing slash only in the text of its link.
    if link.text == unquote(name) + "/":
        return name + "/"
    return name


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[_Link] = []
        self.has_password_field = False
        self._is_in_link = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value or "" for name, value in attrs}
        if tag == "input" and attributes.get("type", "").lower() == "password":
            self.has_password_field = True
        target = attributes.get("href")
        is_next_page = "next" in attributes.get("rel", "").lower().split()
        if target and (tag == "a" or (tag == "link" and is_next_page)):
            self.links.append(_Link(target, is_next_page))
            self._is_in_link = tag == "a"

    def handle_endtag(self, tag: str) -> None:
        if tag == "a":
            self._is_in_link = False

    def handle_data(self, data: str) -> None:
        if self._is_in_link and not self.links[-1].text:
            self.links[-1].text = data.strip()
