"""A request and reply load: `serve PORT...`, or `ask ADDRESS PORT`."""

import os
import socket
import struct
import sys
import threading

REPLY = bytes(range(256)) * 256


def answer(connection):
    with connection, connection.makefile("rb") as requests:
        while header := requests.read(4):
            requests.read(*struct.unpack("I", header))
            connection.sendall(REPLY)


def serve(port):
    listener = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    os.write(1, b"listening\n")
    while True:
        threading.Thread(target=answer, args=(listener.accept()[0],)).start()


def ask(address, port):
    """Each line of the input gives a CPU, how many requests to make from it, and their size."""
    with socket.create_connection((address, port), timeout=20) as connection, connection.makefile("rb") as replies:
        for line in sys.stdin:
            cpu, count, size = map(int, line.split())
            os.sched_setaffinity(0, {cpu})
            for _ in range(count):
                connection.sendall(struct.pack("I", size) + bytes(size))
                assert replies.read(len(REPLY)) == REPLY
            print("answered", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        for port in sys.argv[2:]:
            threading.Thread(target=serve, args=(int(port),)).start()
    else:
        ask(sys.argv[2], int(sys.argv[3]))
