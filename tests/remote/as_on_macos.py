"""Run a Python program without what macOS lacks: Linux's own calls, /proc and long sockets."""

import ctypes
import fcntl
import os
import resource
import select
import signal
import sys
import time

LINUX_ONLY = {
    os: "sched_getaffinity sched_setaffinity pidfd_open pipe2 memfd_create eventfd O_PATH "
    "O_TMPFILE fdatasync posix_fallocate posix_fadvise splice copy_file_range getxattr waitid",
    select: "epoll",
    signal: "pidfd_send_signal sigtimedwait sigwaitinfo SIGRTMIN SIGPWR",
    time: "CLOCK_BOOTTIME",
    fcntl: "F_SETPIPE_SZ F_GETPIPE_SZ",
    resource: "prlimit",
}


class MacLibrary(ctypes.CDLL):
    def __getattr__(self, name):
        if name in ("prctl", "statx", "memfd_create", "syscall", "inotify_init1"):
            raise AttributeError(name)
        return super().__getattr__(name)


def watch(event, arguments):
    if event in ("open", "os.scandir", "os.listdir") and str(arguments[0]).startswith("/proc"):
        raise FileNotFoundError(arguments[0])
    if event == "subprocess.Popen":
        sockets = [x for x in map(str, arguments[1]) if x.startswith("-oControlPath=")]
        assert all(len(x.partition("=")[2]) + 17 < 104 for x in sockets), sockets


if __name__ == "__main__":
    import sysconfig

    sysconfig.get_config_vars()  # Its data file is named after the real platform.
    for module, names in LINUX_ONLY.items():
        for name in names.split():
            vars(module).pop(name, None)
    ctypes.CDLL, sys.platform = MacLibrary, "darwin"
    sys.modules["_scproxy"] = type(sys)("_scproxy")
    vars(sys.modules["_scproxy"]).update(_get_proxy_settings=dict, _get_proxies=dict)
    sys.addaudithook(watch)
    exec(sys.argv[1])
