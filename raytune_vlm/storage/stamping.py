"""Sizes and times of many files, in few requests however much else their store holds."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from raytune_vlm.storage import s3
from raytune_vlm.storage.s3 import Bucket, Page, Stamp
from raytune_vlm.storage.uris import info, is_local

_WORTH_A_PAGE = 8  # files that a page of a listing must settle, or asking for each is quicker
T = TypeVar("T")


def for_each(ask: Callable[[str], T], names: Sequence[str]) -> list[T]:
    """Several at a time, since a request is mostly a wait."""
    if len(names) < 2:
        return list(map(ask, names))
    with ThreadPoolExecutor(s3.THREADS) as pool:
        return [one for at in range(0, len(names), 1024) for one in pool.map(ask, names[at : at + 1024])]


def stamps(uris: Sequence[str]) -> list[Stamp]:
    """Each file's size and modification time, which tell cheaply that it has not changed; both None for no file."""
    found: dict[str, Stamp] = {}
    buckets: dict[Bucket, dict[str, str]] = defaultdict(dict)
    others = []
    for uri in dict.fromkeys(uris):
        if is_local(uri):
            found[uri] = _stamp(uri)
        elif place := s3.find(uri):
            buckets[place[0]][uri] = place[1]
        else:
            others.append(uri)
    found.update(zip(others, for_each(_stamp, others), strict=True))
    for bucket, keys in buckets.items():
        known = dict(_scan(bucket, sorted(set(keys.values()))))
        found.update((uri, known[key]) for uri, key in keys.items())
    return [found[uri] for uri in uris]


def _stamp(uri: str) -> Stamp:
    return [found.size, found.mtime_ns] if (found := info(uri)).is_file else [None, None]


def _scan(bucket: Bucket, keys: Sequence[str]) -> Iterator[tuple[str, Stamp]]:
    """Each page starts at the next key wanted. Where keys lie far apart, ever longer runs are asked for one by one."""
    if len(keys) == 1:
        ahead = _ahead.get()
        yield keys[0], ahead.stamp(bucket, keys[0]) if ahead else bucket.stamp(keys[0])
        return
    at, run = 0, 0
    while at < len(keys):
        end = at
        if page := bucket.page(keys[at], keys[-1]):
            end = len(keys) if page.last is None else bisect.bisect_right(keys, page.last, at)
            yield from ((key, page.stamps.get(key, [None, None])) for key in keys[at:end])
        run = 0 if end - at >= _WORTH_A_PAGE else max(2 * run, _WORTH_A_PAGE)
        singly, at = keys[end : end + run], end + run
        yield from zip(singly, for_each(bucket.stamp, singly), strict=True)


class _Ahead:
    """Answers for single files from the pages around earlier ones, and lists more only while that pays."""

    def __init__(self) -> None:
        self._pages: list[tuple[Bucket, Page]] = []
        self._credit = 4 * _WORTH_A_PAGE

    def stamp(self, bucket: Bucket, key: str) -> Stamp:
        page = next((page for of, page in reversed(self._pages) if of is bucket and page.covers(key)), None)
        if page:
            self._credit += 1
        elif self._credit >= _WORTH_A_PAGE:
            self._credit -= _WORTH_A_PAGE
            if page := bucket.page(key, key[: key.find("/") + 1]):
                self._pages = [*self._pages[-15:], (bucket, page)]
        return page.stamps.get(key, [None, None]) if page and page.covers(key) else bucket.stamp(key)


_ahead: ContextVar[_Ahead | None] = ContextVar("ahead", default=None)


@contextmanager
def looking_ahead() -> Iterator[None]:
    """For stamping files one by one just before they are read. A stamp may be as old as the block."""
    token = _ahead.set(_Ahead())
    try:
        yield
    finally:
        _ahead.reset(token)
