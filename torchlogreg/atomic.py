"""Atomic file writes: a reader sees the old content or the complete new content."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The errors for a full disk, an exceeded quota and the file size limit.
NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TEMPORARY_SUFFIX = ".torchlogreg-partial"


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` when the block ends without error."""
    temporary_path = path.with_name(f".{os.urandom(6).hex()}{_TEMPORARY_SUFFIX}")
    try:
        # Set the mode first, so that a private file's new content is never readable by others.
        mode = path.stat().st_mode & 0o777 if path.is_file() else None
        if mode is not None:
            temporary_path.touch(mode | 0o600)
        yield temporary_path
        if mode is not None:
            # Some network and FAT file systems have no modes.
            with suppress(OSError):
                temporary_path.chmod(mode)
        temporary_path.replace(path)
    except OSError as error:
        # The error names the temporary file, or for a full disk no file at all.
        if str(error.filename) == str(temporary_path) or error.errno in NO_SPACE_ERRNOS:
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def write_through(path: Path) -> Iterator[Path]:
    """Yield a path for `replace_atomically`, whose content reaches a link, pipe or device."""
    is_replaceable = not path.exists() or (
        path.is_file()
        and path.stat().st_nlink == 1
        # /dev/stdout may resolve to a regular file that the shell holds open.
        and path.absolute().parent not in (Path("/dev"), Path("/dev/fd"))
    )
    if is_replaceable:
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        yield target
        return
    with tempfile.TemporaryDirectory() as directory:
        yield (staged := Path(directory, path.name))
        with staged.open("rb") as source, path.open("wb") as sink:
            shutil.copyfileobj(source, sink)


def write_durably(path: Path, *buffers: bytes | memoryview) -> None:
    """Write `buffers` to `path` atomically and fsync, so that the file survives a power failure."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(buffers)
        file.flush()
        os.fsync(file.fileno())
    # Windows and some network file systems cannot sync a directory.
    with suppress(OSError):
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files of killed writers. No process may be writing to `directory`."""
    for temporary_path in directory.glob(f".*{_TEMPORARY_SUFFIX}"):
        temporary_path.unlink(missing_ok=True)
