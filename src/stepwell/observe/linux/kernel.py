"""This module has the kernel's interfaces that `os` lacks: seccomp, ptrace and prctl.

The seccomp filter stops a traced thread at the system calls of interest, and lets all others run at
full speed.
"""

import ctypes
import errno
import os
import struct
from ctypes import c_long, c_void_p

from stepwell.observe.hooks.journal import UNSTOPPED

# The calls of interest have these numbers on x86-64, and on AArch64, which lacks the older ones.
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
    "accept": (43, 202),
    "accept4": (288, 242),
    "sendto": (44, 206),
    "chroot": (161, 51),
    "pivot_root": (155, 41),
    "setns": (308, 268),
    "open_by_handle_at": (304, 265),
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
}
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}

SUPPORTED = os.uname().machine in _MACHINES and struct.calcsize("P") == 8
_COLUMN, ARCH, _SECCOMP = _MACHINES.get(os.uname().machine, _MACHINES["x86_64"])
FORKS = ("clone", "clone3", "fork", "vfork")
NAMES = {number: name for name, row in _NUMBERS.items() if (number := row[_COLUMN]) is not None}

_UNFILTERED = {(0, 63)[_COLUMN]: "read", (318, 278)[_COLUMN]: "getrandom"}
_IO_URING_SETUP = 425
_X32_BIT = 0x40000000
_AT_EMPTY_PATH = 0x1000
_FLAGS_ARGUMENT = {"newfstatat": 3, "statx": 2}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
# An instruction has a code, the jumps if true and if false, and an operand.
_Instruction = tuple[int, int, int, int]
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_TRACE = (_RETURN, 0, 0, 0x7FF00000)
_REFUSE = (_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)

EVENT_EXEC, EVENT_SECCOMP, EVENT_STOP = 4, 7, 128

_CONT, _GETEVENTMSG, _SEIZE, _LISTEN, _GET_SYSCALL_INFO = 7, 0x4201, 0x4206, 0x4208, 0x420E
_DETACH, _SYSCALL, _GETSIGINFO = 17, 24, 0x4202
# Follow fork, vfork and clone; report exec and seccomp; kill the tracees if the tracer dies.
_OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_THREAD_OPTIONS = 0x1 | 0x8  # These mark the stops at calls, and follow threads.
_SET_PTRACER = 0x59616D61
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 1, 36, 38
_SET_MODE_FILTER, _SPEC_ALLOW = 1, 4
_CLOSE_ON_EXEC = 1
_LONGEST_PATH = 4096
_MOST_OPEN = 64

_libc = ctypes.CDLL(None, use_errno=True)
_ptrace, _prctl, _syscall = _libc.ptrace, _libc.prctl, _libc.syscall
_ptrace.argtypes = _syscall.argtypes = [c_long] * 4
_prctl.argtypes = [c_long] * 5

_buffer = ctypes.create_string_buffer(88)  # It holds a `struct ptrace_syscall_info`.
_BUFFER = ctypes.addressof(_buffer)
_call = struct.Struct("4xI16xQ6Q")


def _build_filter() -> bytes:
    """Return a classic BPF program over `struct seccomp_data`."""
    program: list[_Instruction] = [
        *((_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, ARCH), _TRACE),
        *((_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32_BIT), _TRACE),
        # What io_uring opens is invisible. Programs do without it, as they must in Docker.
        *((_IF_EQUAL, 0, 1, _IO_URING_SETUP), _REFUSE),
    ]
    for number, name in (each for each in NAMES.items() if each[1] not in FORKS):
        verdict = _verdict(name)
        program += [(_IF_EQUAL, 0, len(verdict), number), *verdict]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, _ALLOW])


def _verdict(name: str) -> list[_Instruction]:
    noted = [_argument(0), (_IF_EQUAL, 0, 1, UNSTOPPED & 0xFFFFFFFF), _ALLOW]
    if name == "openat":
        return [*noted, _TRACE]
    if name in _FLAGS_ARGUMENT:  # With AT_EMPTY_PATH it is an fstat.
        flags = _argument(_FLAGS_ARGUMENT[name])
        return [*noted, flags, (_IF_ANY_BIT, 0, 1, _AT_EMPTY_PATH), _ALLOW, _TRACE]
    if name == "sendto":  # Without the length of an address it is a send.
        return [_argument(5), (_IF_EQUAL, 0, 1, 0), _ALLOW, _TRACE]
    return [_TRACE]


def _argument(index: int) -> _Instruction:
    return _LOAD, 0, 0, 16 + 8 * index


_filter = _build_filter()


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def adopt_orphans() -> None:
    """Make this process the parent of its descendants whose own parents have ended."""
    _checked(_prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def memory_file() -> int:
    """Open a file without a name. conda-forge builds Python without `os.memfd_create`."""
    return _checked(_libc.memfd_create(b"stepwell", _CLOSE_ON_EXEC))


def die_with_parent() -> None:
    _checked(_prctl(_SET_PDEATHSIG, 9, 0, 0, 0))


def install_filter() -> None:
    """Install the filter. Do so only once traced, or every call of interest fails."""
    _checked(_prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    code = ctypes.create_string_buffer(_filter)
    program = (c_void_p * 2)(len(_filter) // 8, ctypes.addressof(code))
    # Older kernels slow down filtered processes against speculation, unless told not to.
    _checked(_syscall(_SECCOMP, _SET_MODE_FILTER, _SPEC_ALLOW, ctypes.addressof(program)))


def seize(pid: int) -> None:
    _checked(_ptrace(_SEIZE, pid, 0, _OPTIONS))


def seize_threads(pid: int) -> None:
    """Trace a process that has no filter, and the threads that it starts."""
    _checked(_ptrace(_SEIZE, pid, 0, _THREAD_OPTIONS))


def allow_tracer(pid: int) -> None:
    _prctl(_SET_PTRACER, pid, 0, 0, 0)  # It fails where nobody needs this permission.


def detach(tid: int) -> None:
    _checked(_ptrace(_DETACH, tid, 0, 0))


def resume(tid: int, signal: int = 0, to_next_call: bool = False) -> None:
    # It fails only if the thread has just been killed.
    _ptrace(_SYSCALL if to_next_call else _CONT, tid, 0, signal)


def stay_stopped(tid: int) -> None:
    _ptrace(_LISTEN, tid, 0, 0)


def former_id(tid: int) -> int:
    """Return the id that a thread had before its exec gave it the process's."""
    _checked(_ptrace(_GETEVENTMSG, tid, 0, _BUFFER))
    return int.from_bytes(_buffer[:8], "little")  # type: ignore[arg-type]


def sender(tid: int) -> int:
    """Return the process that sent the signal at which a thread is stopped, or 0."""
    info = ctypes.create_string_buffer(128)
    _ptrace(_GETSIGINFO, tid, 0, ctypes.addressof(info))
    return int.from_bytes(info.raw[16:20], "little")


def pending_call(tid: int) -> tuple[int, ...]:
    """Return the ABI, the number and the six arguments of the call at which a thread stopped."""
    _checked(_ptrace(_GET_SYSCALL_INFO, tid, len(_buffer), _BUFFER))
    return _call.unpack_from(_buffer)


def entered_call(tid: int) -> tuple[str, list[int]] | None:
    """Name the call that a thread without a filter is about to make, if it is one of interest."""
    if _ptrace(_GET_SYSCALL_INFO, tid, len(_buffer), _BUFFER) < 0 or _buffer[0] != b"\1":
        return None
    arch, number, *arguments = _call.unpack_from(_buffer)
    name = _UNFILTERED.get(number) or NAMES.get(number)
    if arch != ARCH or number == _IO_URING_SETUP:
        return "", arguments
    is_fstat = name in _FLAGS_ARGUMENT and arguments[_FLAGS_ARGUMENT[name]] & _AT_EMPTY_PATH
    if arguments[0] & 0xFFFFFFFF == UNSTOPPED & 0xFFFFFFFF and name in _FLAGS_ARGUMENT:
        return None
    is_send = name == "sendto" and not arguments[5]
    return (name, arguments) if name and not (is_fstat or is_send) else None


class TraceeMemory:
    """This reads the memory of stopped threads, where the paths of their calls lie."""

    def __init__(self) -> None:
        self._files: dict[int, int] = {}

    def read(self, tid: int, address: int, size: int) -> bytes:
        if address >> 63:
            raise OSError(errno.EFAULT, "bad address")
        if tid not in self._files:
            if len(self._files) >= _MOST_OPEN:
                self.forget(next(iter(self._files)))
            self._files[tid] = os.open(f"/proc/{tid}/mem", os.O_RDONLY)
        return os.pread(self._files[tid], size, address)

    def string(self, tid: int, address: int) -> bytes:
        text, end, _ = self.read(tid, address, 256).partition(b"\0")
        return text if end else self.read(tid, address, _LONGEST_PATH).partition(b"\0")[0]

    def forget(self, tid: int) -> None:
        """Close the file of a thread that has ended, or has become another program."""
        if tid in self._files:
            os.close(self._files.pop(tid))
