"""Raises a process's limit on open files."""

import contextlib
import resource

MOST_OPEN_FILES = 65_536


def allow_more_open_files() -> None:
    """The usual soft limit of 1,024 is too few for hundreds of episodes with a socket and some files each."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MOST_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS may allow fewer than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
