"""Runs commands as if on macOS or Windows: `python stranger.py PLATFORM COMMANDS_AS_JSON`.

What that system lacks is taken away, and /proc, /sys and default encodings are reported.
Other packages are imported first, since their Linux builds are not what a user there would have.
"""

import asyncio
import ctypes.util  # noqa: F401
import json
import os
import select
import signal
import socket
import sys
import time
import urllib.request  # noqa: F401
import warnings
from functools import partial

import numpy.random  # noqa: F401
import prometheus_client  # noqa: F401
import psutil
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet  # noqa: F401
import rich.live  # noqa: F401
import scipy.special  # noqa: F401
import typer.main  # noqa: F401
import uvloop  # noqa: F401

LINUX_ONLY = {
    os: "sched_getaffinity sched_setaffinity posix_fadvise O_DIRECT O_PATH O_NOATIME "
    "pidfd_open memfd_create getxattr pipe2 fdatasync posix_fallocate",
    select: "epoll",
    socket: "TCP_QUICKACK TCP_KEEPIDLE TCP_CORK SO_PEERCRED",
    time: "CLOCK_BOOTTIME",
}
NOT_ON_WINDOWS = {
    os: "fork killpg setsid getpgid getuid geteuid getgid uname sysconf pread pwrite preadv "
    "statvfs fchmod chown mkfifo getloadavg nice O_NONBLOCK O_NOFOLLOW O_CLOEXEC "
    "O_DIRECTORY WNOHANG",
    signal: "SIGKILL SIGSTOP SIGCONT SIGHUP SIGPIPE SIGALRM SIGUSR1 SIGCHLD SIGWINCH alarm "
    "setitimer pthread_sigmask",
    socket: "AF_UNIX MSG_DONTWAIT SO_REUSEPORT CMSG_SPACE",
    time: "clock_gettime clock_gettime_ns CLOCK_MONOTONIC tzset",
}
UNIX_MODULES = "fcntl resource pwd grp termios tty pty uvloop"

offences = []


class ProactorLike(asyncio.SelectorEventLoop):
    """Windows' default loop cannot watch a socket."""

    def add_reader(self, *arguments):
        raise NotImplementedError

    add_writer = add_reader


def take_away(names):
    for module, attributes in names.items():
        for name in attributes.split():
            vars(module).pop(name, None)


def note_kernel_files(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        path = str(arguments[0])
        # psutil reads these here, and asks the system there.
        if (
            path.startswith(("/proc", "/sys"))
            and "psutil" not in sys._getframe(1).f_code.co_filename
        ):
            offences.append(f"read {path}")


def note_encoding(message, category, filename, lineno, *rest):
    if category is EncodingWarning and f"{os.sep}stallscope{os.sep}" in filename:
        offences.append(f"default encoding at {filename}:{lineno}")


def become(platform):
    take_away(LINUX_ONLY)
    sys.platform, psutil.LINUX = platform, False
    del psutil.Process.cpu_affinity
    if platform == "win32":
        socket.socketpair = partial(socket.socketpair, socket.AF_UNIX)
        take_away(NOT_ON_WINDOWS)
        sys.modules.update(dict.fromkeys(UNIX_MODULES.split()))
        socket.socket.recvmsg = None
        asyncio.new_event_loop = asyncio.events.new_event_loop = ProactorLike
    sys.addaudithook(note_kernel_files)
    warnings.showwarning = note_encoding


if __name__ == "__main__":
    become(sys.argv[1])
    from stallscope.cli.main import main

    for command in json.loads(sys.argv[2]):
        sys.argv[1:] = command
        try:
            main()
        except SystemExit as ending:
            if ending.code:
                offences.append(f"{command} ended with {ending.code}")
    sys.exit("\n".join(dict.fromkeys(offences)) or 0)
