"""A filter of system calls that keeps a program to one process. RLIMIT_NPROC would not hold for root."""

import errno
import struct

# For each machine: its audit number, the number of clone, and the calls that are refused. Those make
# processes, namespaces, sockets or kernel objects that no limit counts, or reach into another process.
_MACHINES = {
    "x86_64": (0xC000003E, 56, {
        "fork": 57, "vfork": 58, "unshare": 272, "setns": 308, "socket": 41, "shmget": 29, "semget": 64,
        "msgget": 68, "ptrace": 101, "add_key": 248, "request_key": 249, "keyctl": 250, "bpf": 321,
        "io_uring_setup": 425,
    }),
    "aarch64": (0xC00000B7, 220, {
        "unshare": 97, "setns": 268, "socket": 198, "shmget": 194, "semget": 190, "msgget": 186,
        "ptrace": 117, "add_key": 217, "request_key": 218, "keyctl": 219, "bpf": 280, "io_uring_setup": 425,
    }),
}  # fmt: skip
_CLONE3, _CLONE_THREAD, _X32_CALLS = 435, 0x10000, 0x40000000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_SET, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _MACHINE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in seccomp_data
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000


def one_process_filter(machine: str) -> bytes | None:
    """Classic BPF, as bubblewrap reads it. None for a machine whose numbers we do not have."""
    if machine not in _MACHINES:
        return None
    audit, clone, refused = _MACHINES[machine]
    refuse, allow = (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM), (_RETURN, 0, 0, _ALLOW)
    # An instruction is a code, how many to skip if it holds and if it does not, and a value.
    program = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, audit), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), refuse]
    for number in refused.values():
        program += [(_IF_EQUAL, 0, 1, number), refuse]
    # The flags of clone3 cannot be seen. If it is missing, libc starts its threads with clone.
    program += [(_IF_EQUAL, 0, 1, _CLONE3), (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS)]
    program += [(_IF_EQUAL, 1, 0, clone), allow]
    program += [(_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_SET, 1, 0, _CLONE_THREAD), refuse, allow]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
