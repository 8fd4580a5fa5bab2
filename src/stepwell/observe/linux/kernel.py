"""The few kernel interfaces that `os` lacks."""

import ctypes
import errno
import os
import struct
from ctypes import c_long, c_void_p

from stepwell.observe.linux import syscalls

EVENT_EXEC, EVENT_SECCOMP, EVENT_STOP = 4, 7, 128

_CONT, _GETEVENTMSG, _SEIZE, _LISTEN, _GET_SYSCALL_INFO = 7, 0x4201, 0x4206, 0x4208, 0x420E
_DETACH, _GETSIGINFO = 17, 0x4202
# Follow fork, vfork and clone; report exec and seccomp; kill the tracees if the tracer dies.
_OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 1, 36, 38
_SET_MODE_FILTER, _SPEC_ALLOW = 1, 4
_LONGEST_PATH = 4096
_MOST_OPEN = 64

_libc = ctypes.CDLL(None, use_errno=True)
_ptrace, _prctl, _syscall = _libc.ptrace, _libc.prctl, _libc.syscall
_ptrace.argtypes = _syscall.argtypes = [c_long] * 4
_prctl.argtypes = [c_long] * 5

_filter = syscalls.build_filter()
_buffer = ctypes.create_string_buffer(88)  # a `struct ptrace_syscall_info`
_BUFFER = ctypes.addressof(_buffer)
_call = struct.Struct("4xI16xQ6Q")


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def adopt_orphans() -> None:
    _checked(_prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def die_with_parent() -> None:
    _checked(_prctl(_SET_PDEATHSIG, 9, 0, 0, 0))


def install_filter() -> None:
    """Call this only once traced: without a tracer, every call of interest fails."""
    _checked(_prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    code = ctypes.create_string_buffer(_filter)
    program = (c_void_p * 2)(len(_filter) // 8, ctypes.addressof(code))
    # Older kernels slow down filtered processes against speculation, unless told not to.
    _checked(_syscall(syscalls.SECCOMP, _SET_MODE_FILTER, _SPEC_ALLOW, ctypes.addressof(program)))


def seize(pid: int) -> None:
    _checked(_ptrace(_SEIZE, pid, 0, _OPTIONS))


def detach(tid: int) -> None:
    _checked(_ptrace(_DETACH, tid, 0, 0))


def resume(tid: int, signal: int = 0) -> None:
    _ptrace(_CONT, tid, 0, signal)  # fails only if it has just been killed


def stay_stopped(tid: int) -> None:
    _ptrace(_LISTEN, tid, 0, 0)


def former_id(tid: int) -> int:
    """The id that a thread had before its exec gave it the process's."""
    _checked(_ptrace(_GETEVENTMSG, tid, 0, _BUFFER))
    return int.from_bytes(_buffer[:8], "little")  # type: ignore[arg-type]


def sender(tid: int) -> int:
    """The process that sent the signal at which a thread is stopped. 0 if it can't be told."""
    info = ctypes.create_string_buffer(128)
    _ptrace(_GETSIGINFO, tid, 0, ctypes.addressof(info))
    return int.from_bytes(info.raw[16:20], "little")


def pending_call(tid: int) -> tuple[int, ...]:
    """The ABI, the number and the six arguments of the call at which a thread is stopped."""
    _checked(_ptrace(_GET_SYSCALL_INFO, tid, len(_buffer), _BUFFER))
    return _call.unpack_from(_buffer)


class Memory:
    """Reads the memory of stopped threads."""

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
        """The thread has ended, or has become another program."""
        if tid in self._files:
            os.close(self._files.pop(tid))
