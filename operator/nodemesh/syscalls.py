"""System calls that `os` lacks in Pythons built against an old glibc, as conda-forge's are."""

import ctypes
import os

_MFD_CLOEXEC = 1
_CLONE_NEWNET = 0x40000000
_SYS_PIDFD_OPEN = 434  # The same on every architecture that Python supports.


def _libc(function: str, *arguments: int | bytes) -> int:
    result: int = ctypes.CDLL(None, use_errno=True)[function](*arguments)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def memfd_create(name: str, flags: int = _MFD_CLOEXEC) -> int:
    return _libc("memfd_create", os.fsencode(name), flags)


def pidfd_open(pid: int, flags: int = 0) -> int:
    return _libc("syscall", _SYS_PIDFD_OPEN, pid, flags)


def enter_network(namespace: int) -> None:
    """Move the calling thread, alone, into the network namespace that this descriptor names."""
    _libc("setns", namespace, _CLONE_NEWNET)


def supply_missing() -> None:
    """Add these functions to `os` if it lacks them."""
    for function in (memfd_create, pidfd_open):
        if not hasattr(os, function.__name__):
            setattr(os, function.__name__, function)
