"""The system calls of interest, and the seccomp filter that stops at them and no others."""

import errno
import os
import struct

from stepwell.observe.hooks.journal import UNSTOPPED

# Their numbers on x86-64 and on AArch64, which lacks the older calls.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "openat": (257, 56),
    "newfstatat": (262, 79),
    "statx": (332, 291),
    "open": (2, None),
    "openat2": (437, 437),
    "creat": (85, None),
    "stat": (4, None),
    "lstat": (6, None),
    "access": (21, None),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "getdents": (78, None),
    "getdents64": (217, 61),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "truncate": (76, 45),
    "chmod": (90, None),
    "fchmodat": (268, 53),
    "chdir": (80, 49),
    "execve": (59, 221),
    "execveat": (322, 281),
    "connect": (42, 203),
    "bind": (49, 200),
    "listen": (50, 201),
    "sendto": (44, 206),
    "chroot": (161, 51),
    "pivot_root": (155, 41),
    "setns": (308, 268),
    "open_by_handle_at": (304, 265),
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "sched_setaffinity": (203, 122),
    "sched_getaffinity": (204, 123),
}
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}

SUPPORTED = os.uname().machine in _MACHINES and struct.calcsize("P") == 8
_COLUMN, ARCH, SECCOMP = _MACHINES.get(os.uname().machine, _MACHINES["x86_64"])
NAMES = {number: name for name, row in _NUMBERS.items() if (number := row[_COLUMN]) is not None}

_IO_URING_SETUP = 425
_X32_BIT = 0x40000000
_AT_EMPTY_PATH = 0x1000
_FLAGS_ARGUMENT = {"newfstatat": 3, "statx": 2}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_Instruction = tuple[int, int, int, int]  # code, jump if true, jump if false, operand
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_TRACE = (_RETURN, 0, 0, 0x7FF00000)
_REFUSE = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)


def build_filter() -> bytes:
    """A classic BPF program over `struct seccomp_data`."""
    program: list[_Instruction] = [
        *((_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, ARCH), _TRACE),
        *((_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32_BIT), _TRACE),
        # What io_uring opens is invisible. Programs do without it, as they must in Docker.
        *((_IF_EQUAL, 0, 1, _IO_URING_SETUP), _REFUSE),
    ]
    for number, name in NAMES.items():
        verdict = _verdict(name)
        program += [(_IF_EQUAL, 0, len(verdict), number), *verdict]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, _ALLOW])


def _verdict(name: str) -> list[_Instruction]:
    if name in _FLAGS_ARGUMENT:  # with this flag it is an fstat
        flags = _argument(_FLAGS_ARGUMENT[name])
        noted = [_argument(0), (_IF_EQUAL, 0, 1, UNSTOPPED & 0xFFFFFFFF), _ALLOW]
        return [*noted, flags, (_IF_ANY_BIT, 0, 1, _AT_EMPTY_PATH), _ALLOW, _TRACE]
    if name == "sendto":  # without the length of an address it is a send
        return [_argument(5), (_IF_EQUAL, 0, 1, 0), _ALLOW, _TRACE]
    return [_TRACE]


def _argument(index: int) -> _Instruction:
    return _LOAD, 0, 0, 16 + 8 * index
