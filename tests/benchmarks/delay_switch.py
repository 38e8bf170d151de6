"""An Ethernet switch that holds every frame for a fixed time, for kernels that are built without netem.

It delays packets and not a connection's bytes, so TCP sees the round trip as it would on a real link.
"""

import collections
import fcntl
import os
import select
import struct
import time

# From linux/if_tun.h. With the offloads a frame holds up to 64 KiB, so a few thousand a second fill 1 Gbit/s.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_VIRTIO_HEADER = 0x0002 | 0x1000 | 0x4000
CHECKSUM_AND_SEGMENTATION = 0x01 | 0x02
DESTINATION, SOURCE = slice(10, 16), slice(16, 22)  # after the virtio header
LARGEST_FRAME = 2**16 + 64


def open_port(device):
    """Makes a network device of that name, which lasts as long as the descriptor that this returns."""
    port = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(port, TUNSETIFF, struct.pack("16sH22x", device.encode(), TAP_WITH_VIRTIO_HEADER))
    fcntl.ioctl(port, TUNSETOFFLOAD, CHECKSUM_AND_SEGMENTATION)
    return port


def forward(ports, delay, should_stop):
    held, port_of = collections.deque(), {}
    while not should_stop.is_set():
        timeout = max(0, held[0][0] - time.monotonic()) if held else 0.1
        for port in select.select(ports, [], [], timeout)[0]:
            frame = os.read(port, LARGEST_FRAME)
            port_of[frame[SOURCE]] = port
            held.append((time.monotonic() + delay, port, frame))
        while held and held[0][0] <= time.monotonic():
            _, source, frame = held.popleft()
            known = port_of.get(frame[DESTINATION])
            for port in [known] if known else set(ports) - {source}:
                os.write(port, frame)
