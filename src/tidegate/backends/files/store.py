"""Which files an address stands for, and their bytes: in local folders, or on S3."""

from __future__ import annotations

import os
import re
import shutil
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any

from tidegate.errors import LoadError, Transient, UsageError, did_you_mean
from tidegate.records import record

DATA_FILE = re.compile(r"\.(csv|tsv|tab|psv|jsonl|ndjson|json|parquet|pq)(\.(gz|gzip|bz2|xz|zstd?|lz4|zip))?$", re.I)
_WILD = re.compile(r"[*?[]")
_HIDDEN = (".", "_", "~", "#")
_TEMPORARY = re.compile(r"(\.(tmp|temp|part|partial|filepart|crdownload|swp|bak|crc|lock)(\.\w+)?|~|_COPYING_)$", re.I)
_CLOCK_STEP = 2.0  # the coarsest that file systems keep


@record
class File:
    path: str
    name: str  # as messages show it: from the folder that the address names
    size: int
    modified: float
    stamp: str  # differs once the file is written again
    is_recent: bool  # so that another write might still leave the stamp as it is
    inode: int = 0  # stays when it is renamed


def _is_recent(moment: float) -> bool:
    return abs(time.time() - moment) < _CLOCK_STEP


class Store(ABC):
    def __init__(self, address: str) -> None:
        self.address = address

    @abstractmethod
    def look(self, path: str, name: str) -> File | None: ...

    @abstractmethod
    def local_copy(self, file: File, scratch: str) -> str:
        """A path to read it from. `scratch` is one that may be written."""

    @abstractmethod
    def _is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def _under(self, folder: str, depth: int | None) -> Iterator[File]: ...

    def _missing(self, path: str) -> UsageError:
        return UsageError(f"{path} does not exist. Check the address.", "no_such_file")

    @property
    def is_pattern(self) -> bool:
        return bool(_WILD.search(self.address))

    def is_unchanged(self, file: File) -> bool:
        now = self.look(file.path, file.name)
        return now is not None and now.stamp == file.stamp

    def files(self, any_suffix: bool) -> tuple[list[File], list[File]]:
        """The files to load, by name; and those of a folder that only their suffix keeps out."""
        with self.translating(self.address):
            if named := self.look(self.address, self.address.rpartition("/")[2]):
                return [named], []
            parts = self.address.rstrip("/").split("/")
            fixed = len(parts)
            while _WILD.search(folder := "/".join(parts[:fixed])) and not self._is_folder(folder):
                fixed -= 1
            if not self._is_folder(folder or "/"):
                raise self._missing(folder)
            pattern = parts[fixed:] or ["**", "*"]
            pattern += ["*"] * (pattern[-1] == "**")
            found = self._under(folder, None if "**" in pattern else len(pattern))
            found = (one for one in found if _matches(one.name.split("/"), pattern))
            visible = [one for one in found if not _TEMPORARY.search(one.name) or _TEMPORARY.search(pattern[-1])]
        visible.sort(key=lambda one: _naturally(one.name))
        if any_suffix or pattern[-1] != "*":
            return visible, []
        return [one for one in visible if DATA_FILE.search(one.name)], [
            one for one in visible if not DATA_FILE.search(one.name)
        ]

    @contextmanager
    def translating(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or str(error)
            if isinstance(error, PermissionError) or re.search("ACCESS_DENIED|SIGNATURE|ACCESS_KEY|40[13]", cause):
                raise LoadError(f"Cannot read {name}: {cause}. Check what you may read.", "no_privilege") from error
            if re.search("NETWORK_CONNECTION|SLOW_DOWN|UNAVAILABLE|INTERNAL_FAILURE|TIMEOUT", cause):
                raise Transient(f"Cannot read {name}: {cause}. Check AWS_ENDPOINT_URL.", "unreachable") from error
            if re.search("No space left|Disk quota|File too large", cause):
                raise LoadError(f"No room to read {name}: {cause}. Point TMPDIR elsewhere.", "disk_full") from error
            raise LoadError(f"Cannot read {name}: {cause}.", "unreadable_file") from error


def _naturally(name: str) -> tuple[list[Any], str]:
    """So that part-9 comes before part-10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))], name


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """As in a shell, a wildcard does not start a hidden name."""
    if not parts or not pattern:
        return not parts and not pattern
    is_hidden = parts[0].startswith(_HIDDEN) and parts[0][0] != pattern[0][0]
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or (not is_hidden and _matches(parts[1:], pattern))
    as_typed = DATA_FILE.sub(lambda suffix: suffix[0].lower(), parts[0])
    is_match = fnmatchcase(parts[0], pattern[0]) or fnmatchcase(as_typed, pattern[0])
    return is_match and not is_hidden and _matches(parts[1:], pattern[1:])


class Folders(Store):
    def look(self, path: str, name: str) -> File | None:
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not stat.S_ISREG(found.st_mode):
            return None
        # A program can set the time of modification back, but not that of the change.
        stamp = f"{found.st_size}-{found.st_mtime_ns}-{found.st_ctime_ns}"
        shown = os.fsencode(name).decode(errors="backslashreplace")
        return File(path, shown, found.st_size, found.st_mtime, stamp, _is_recent(found.st_ctime), found.st_ino)

    def local_copy(self, file: File, scratch: str) -> str:
        return file.path

    def _is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def _under(self, folder: str, depth: int | None, above: tuple[str, ...] = ()) -> Iterator[File]:
        for entry in list(os.scandir(folder or "/")):
            if file := self.look(entry.path, "/".join((*above, entry.name))):
                yield file
            elif depth != 1 and entry.is_dir(follow_symlinks=depth is not None):
                try:
                    yield from self._under(entry.path, depth and depth - 1, (*above, entry.name))
                except PermissionError:
                    if not entry.name.startswith((*_HIDDEN, "lost+found")):
                        raise

    def _missing(self, path: str) -> UsageError:
        folder, name = os.path.split(path)
        hint = did_you_mean(name, os.listdir(folder) if os.path.isdir(folder) else [])
        return UsageError(f"{path} does not exist.{hint or ' Check the path.'}", "no_such_file")


class Bucket(Store):
    def __init__(self, address: str, timeout: float) -> None:
        from pyarrow import fs

        super().__init__(address)
        if not re.match(r"s3://[\w.-]+(/|$)", address):
            raise UsageError("Write s3://bucket/path, and give keys in the AWS_* variables.", "bad_endpoint")
        variables = os.environ
        self._fs = fs
        self._s3 = fs.S3FileSystem(
            endpoint_override=variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL"),
            region=variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION"),
            connect_timeout=timeout,
            request_timeout=timeout,
            retry_strategy=fs.AwsStandardS3RetryStrategy(1),  # the run's own attempts are enough
        )

    def _info(self, path: str) -> Any:
        try:
            return self._s3.get_file_info(path.removeprefix("s3://").rstrip("/"))
        except ValueError as error:
            raise UsageError(f"{path} is no S3 address: {error}.", "bad_endpoint") from None

    def _file(self, info: Any, name: str) -> File:
        seconds = info.mtime_ns // 10**9  # a listing may be more precise than a look at one object
        return File(f"s3://{info.path}", name, info.size, seconds, f"{info.size}-{seconds}", _is_recent(seconds))

    def look(self, path: str, name: str) -> File | None:
        info = self._info(path)
        return self._file(info, name) if info.is_file else None

    def local_copy(self, file: File, scratch: str) -> str:
        with suppress(FileNotFoundError):
            os.remove(scratch)
        with self._s3.open_input_stream(file.path.removeprefix("s3://"), None) as given, open(scratch, "wb") as copy:
            shutil.copyfileobj(given, copy, 8 << 20)
        return scratch

    def _is_folder(self, path: str) -> bool:
        # S3 has no empty folders, so a prefix with nothing left under it is one as long as its bucket is there.
        is_file_name = DATA_FILE.search(path) and self._info(path).type != self._fs.FileType.Directory
        bucket = "/".join(path.split("/")[:3])
        return not (is_file_name or _WILD.search(path)) and self._info(bucket).type == self._fs.FileType.Directory

    def _under(self, folder: str, depth: int | None) -> Iterator[File]:
        prefix = folder.removeprefix("s3://")
        for info in self._s3.get_file_info(self._fs.FileSelector(prefix, allow_not_found=True, recursive=depth != 1)):
            if info.is_file:
                yield self._file(info, info.path[len(prefix) + 1 :])
