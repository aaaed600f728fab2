"""The system-call filter, as a classic BPF program.

It refuses some calls outright, and hands others to the listener in actors/supervisor.
"""

import errno
import struct
from functools import cache

from msgspec import Struct

MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)

# Ways into other processes, around this filter, or to the kernel's store of keys.
_ALWAYS_DENIED = {
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    "io_uring_setup": (425, 425),
    "io_uring_enter": (426, 426),
    "io_uring_register": (427, 427),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "bpf": (321, 280),
}
_HOST_IPC = {
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "semget": (64, 190),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "semctl": (66, 191),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
}
# The listener judges a file by its path, which a mount could change.
_MOUNTS = {
    "mount": (165, 40),
    "umount2": (166, 39),
    "pivot_root": (155, 41),
    "open_tree": (428, 428),
    "move_mount": (429, 429),
    "fsopen": (430, 430),
    "fspick": (433, 433),
    "mount_setattr": (442, 442),
    "open_tree_attr": (467, 467),
}
# The listener does not make these. Programs fall back on the older calls, which it does.
_UNSUPPORTED = {
    "openat2": (437, 437),
    "setxattrat": (463, 463),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
}
_ABSENT = -1
# These go to the listener, and so does `open` with a flag that writes.
_WRITES = {
    "creat": (85, _ABSENT),
    "truncate": (76, 45),
    "mkdir": (83, _ABSENT),
    "mkdirat": (258, 34),
    "mknod": (133, _ABSENT),
    "mknodat": (259, 33),
    "symlink": (88, _ABSENT),
    "symlinkat": (266, 36),
    "link": (86, _ABSENT),
    "linkat": (265, 37),
    "unlink": (87, _ABSENT),
    "rmdir": (84, _ABSENT),
    "unlinkat": (263, 35),
    "rename": (82, _ABSENT),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "chmod": (90, _ABSENT),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "umask": (95, 166),
    # Undo would take a time that is not in the journal for a sign of somebody's edit.
    "utime": (132, _ABSENT),
    "utimes": (235, _ABSENT),
    "futimesat": (261, _ABSENT),
    "utimensat": (280, 88),
    # An access control list is an attribute, and sets the mode too.
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
}
# A read-only mount refuses these, but Landlock does not govern them.
_OWNERS = {
    "chown": (92, _ABSENT),
    "lchown": (94, _ABSENT),
    "fchown": (93, 55),
    "fchownat": (260, 54),
}
_ATTRIBUTES = {
    **_OWNERS,
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
}
CALLS = {
    **_ALWAYS_DENIED,
    **_HOST_IPC,
    **_MOUNTS,
    **_UNSUPPORTED,
    **_WRITES,
    **_ATTRIBUTES,
    "open": (2, _ABSENT),
    "openat": (257, 56),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "bind": (49, 200),
    "listen": (50, 201),
    "connect": (42, 203),
    "setsockopt": (54, 208),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "ioctl": (16, 29),
    "prctl": (157, 167),
}

_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK = 1, 2, 10, 16
_SOCK_STREAM, _SOCK_DGRAM, _SOCK_SEQPACKET, _SOCKET_TYPE = 1, 2, 5, 0xF
_IPPROTO_TCP, _IPPROTO_UDP, _MSG_FASTOPEN = 6, 17, 0x20000000
_JOINS_A_GROUP = {0: [35, 39, 42, 46], 41: [20, 27, 42, 46]}  # The options of IPv4 and of IPv6.
_INTERNET_ADDRESS_BYTES = [16, 28, 128]  # For IPv4, for IPv6, and with room for any.
_OPEN_TO_WRITE = 0o1103  # O_WRONLY, O_RDWR, O_CREAT and O_TRUNC.
_TYPE_INTO_TERMINAL = [0x5412, 0x541C]  # TIOCSTI and TIOCLINUX.
_CHATTR = [0x40086602, 0x401C5820]  # FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR.
_PR_SET_DUMPABLE = 4
_X32_CALLS = 0x40000000
# Offsets in the kernel's `seccomp_data`.
_CALL, _ARCH, _ARGUMENTS = 0, 4, 16


class Filter(Struct, frozen=True):
    program: bytes
    listened: dict[int, str]  # The calls that it hands to the listener, by number.


def call_number(name: str, machine: str) -> int:
    return CALLS[name][MACHINES.index(machine)]


@cache
def seccomp_filter(
    machine: str,
    *,
    namespaces: bool,
    open_network: bool,
    kernel_filters_unix: bool,
    kernel_copies_descriptors: bool,
    grants_sockets: bool,
    listens_to_reads: bool = False,
    in_image: bool = False,
) -> Filter:
    """With `namespaces`, the sandbox has its own mounts, IPC and, if that is closed, network."""
    listened = [*_WRITES, *([] if namespaces else _ATTRIBUTES)]
    listened += ["open", "openat"] * listens_to_reads
    kernel_judges = namespaces and kernel_filters_unix and not grants_sockets
    if not (kernel_judges and (open_network or kernel_copies_descriptors)):
        listened += ["bind", "connect"]
    shares_network = not (namespaces or open_network)
    listener_makes_sockets = "connect" in listened and not kernel_copies_descriptors
    listened += ["listen"] * (not open_network or listener_makes_sockets)
    listened += ["socket"] * listener_makes_sockets
    rules = {
        "open": _argument(1) + _if_any_bit(_OPEN_TO_WRITE, _LISTEN) + _ALLOW,
        "openat": _argument(2) + _if_any_bit(_OPEN_TO_WRITE, _LISTEN) + _ALLOW,
        **dict.fromkeys(listened, _LISTEN),
        **dict.fromkeys([*_ALWAYS_DENIED, *_MOUNTS, *([] if namespaces else _HOST_IPC)], _DENY),
        **dict.fromkeys(_UNSUPPORTED, _fail_with(errno.ENOSYS)),
        # An image has only root, but tar and package managers stop if they cannot give files away.
        **dict.fromkeys(_OWNERS if in_image else (), _fail_with(0)),
        **_socket_rules(shares_network, kernel_filters_unix, listener_makes_sockets),
    }
    if not (open_network or "connect" in listened):
        # The namespace confines it. The listener only leads TCP to the services that are granted.
        rules["connect"] = _argument(2) + _among(_INTERNET_ADDRESS_BYTES, _LISTEN) + _ALLOW
        listened.append("connect")
    refused_requests = _TYPE_INTO_TERMINAL + ([] if namespaces else _CHATTR)
    rules["ioctl"] = _argument(1) + _among(refused_requests, _DENY) + _ALLOW
    # The listener could not read the paths of a process that had made itself non-dumpable.
    rules["prctl"] = _argument(0) + _among([_PR_SET_DUMPABLE], _fail_with(0)) + _ALLOW
    numbers = {name: call_number(name, machine) for name in rules}
    present = {number: name for name, number in numbers.items() if number != _ABSENT}
    native = _instruction(0x15, _AUDIT_ARCH[MACHINES.index(machine)], skip_if=1)
    program = _load(_ARCH) + native + _DENY
    program += _load(_CALL) + _instruction(0x35, _X32_CALLS, skip_if_not=1) + _DENY
    program += b"".join(_among([number], rules[name]) for number, name in present.items()) + _ALLOW
    listened += ["open", "openat"]
    calls = {number: name for number, name in present.items() if name in listened}
    if shares_network:  # Unless the listener makes every socket, it gets only those for UDP.
        calls.setdefault(numbers["socket"], "udp_socket")
    return Filter(program, calls)


def _socket_rules(
    shares_network: bool, kernel_filters_unix: bool, listener_makes_sockets: bool
) -> dict[str, bytes]:
    """The listener checks `connect`, so a socket that could send without it is refused."""
    kind = _argument(1) + _instruction(0x54, _SOCKET_TYPE)

    def unix(then: bytes) -> bytes:
        connected = kind + _among([_SOCK_STREAM, _SOCK_SEQPACKET], then) + _DENY
        return then if kernel_filters_unix else connected

    make = internet = netlink = _LISTEN if listener_makes_sockets else _ALLOW
    rules = {"socketpair": unix(_ALLOW)}
    if shares_network:
        tcp = _argument(2) + _among([0, _IPPROTO_TCP], make) + _DENY
        # The listener makes a UDP socket that cannot send. Joining a group would send by itself.
        udp = _argument(2) + _among([0, _IPPROTO_UDP], _LISTEN) + _DENY
        internet = kind + _among([_SOCK_STREAM], tcp) + _among([_SOCK_DGRAM], udp) + _DENY
        joins = (
            _among([level], _argument(2) + _among(options, _DENY) + _ALLOW)
            for level, options in _JOINS_A_GROUP.items()
        )
        rules["setsockopt"] = _argument(1) + b"".join(joins) + _ALLOW
        netlink = _argument(2) + _among([0], make) + _DENY  # For the list of interfaces.
        for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
            rules[name] = _argument(flags) + _if_any_bit(_MSG_FASTOPEN, _DENY) + _ALLOW
    families = _among([_AF_UNIX], unix(make)) + _among([_AF_INET, _AF_INET6], internet)
    return rules | {"socket": _argument(0) + families + _among([_AF_NETLINK], netlink) + _DENY}


def _instruction(code: int, value: int, skip_if: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("<HBBI", code, skip_if, skip_if_not, value)


def _load(offset: int) -> bytes:
    return _instruction(0x20, offset)


def _argument(place: int) -> bytes:
    """Loads its lower half, which is all that the kernel uses of an `int`."""
    return _load(_ARGUMENTS + 8 * place)


def _among(values: list[int], then: bytes) -> bytes:
    return b"".join(_instruction(0x15, each, skip_if_not=len(then) // 8) + then for each in values)


def _if_any_bit(bits: int, then: bytes) -> bytes:
    return _instruction(0x45, bits, skip_if_not=len(then) // 8) + then


def _fail_with(number: int) -> bytes:
    """With 0, the call seems to succeed and does nothing."""
    return _instruction(0x06, 0x00050000 | number)


_ALLOW = _instruction(0x06, 0x7FFF0000)
_LISTEN = _instruction(0x06, 0x7FC00000)
_DENY = _fail_with(errno.EPERM)
