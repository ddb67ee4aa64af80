"""The jobs of benchmarks.batch: python batch_jobs.py KIND FILE STEPS [SECONDS].

It takes so many steps, or as many as fit in the time, and prints their number. Run by path, to start quickly.
"""

import hashlib
import mmap
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

MIB = 1 << 20
FILE_MIB = 512
STREAMS = 4


def streams(path, transfer):
    """A step moves 64 MiB past the page cache, in four streams of 4 MiB requests."""
    descriptor = os.open(path, os.O_RDWR | os.O_DIRECT)
    buffers = [mmap.mmap(-1, 4 * MIB) for _ in range(STREAMS)]  # aligned, as direct I/O needs
    for buffer in buffers:
        buffer.write(os.urandom(4096) * 1024)

    def stream(index, start_mib):
        for mib in range(start_mib + 16 * index, start_mib + 16 * (index + 1), 4):
            transfer(descriptor, [buffers[index]], mib * MIB)

    with ThreadPoolExecutor(STREAMS) as pool:
        while True:
            for start_mib in range(0, FILE_MIB, 64):
                yield list(pool.map(stream, range(STREAMS), [start_mib] * STREAMS))


def light(path):
    """A step reads 16 KiB from anywhere, and computes for about a millisecond."""
    descriptor, buffer, places = os.open(path, os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 16 << 10), random.Random(1)
    while True:
        os.preadv(descriptor, [buffer], places.randrange(FILE_MIB * 64) << 14)
        yield hashlib.md5(buffer[:] * 32).digest()


def mapped(path):
    """A step touches each page of 16 MiB of a mapped file. Each pass evicts the file, as if it outgrew memory."""
    descriptor = os.open(path, os.O_RDONLY)
    while True:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as memory:
            for start in range(0, FILE_MIB * MIB, 16 * MIB):
                yield memory[start : start + 16 * MIB : mmap.PAGESIZE]


KINDS = {
    "read": lambda path: streams(path, os.preadv),
    "write": lambda path: streams(path, os.pwritev),
    "light": light,
    "mmap": mapped,
}

if __name__ == "__main__":
    kind, path, steps, seconds = [*sys.argv[1:], "inf"][:4]
    deadline = time.monotonic() + float(seconds)
    for taken, _ in enumerate(KINDS[kind](path), 1):
        if taken == int(steps) or time.monotonic() > deadline:
            break
    print(taken)
