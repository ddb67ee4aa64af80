import errno
import os
from collections import Counter, defaultdict

import pytest

from vnuioa.host.cpu.processes import identify
from vnuioa.host.memory import libnuma
from vnuioa.host.memory.address_space import GIB, MIB, Mapping
from vnuioa.managers.memory import page_mover
from vnuioa.managers.memory.page_mover import MoveRequest, Transfer


def test_a_busy_page_and_those_behind_it_are_tried_again_and_a_stuck_one_is_given_up(monkeypatch):
    shared, busy, stuck = 0, 2, 5
    nodes, tries = dict.fromkeys(range(6), 0), Counter()

    def move_pages(_pid, addresses, node):
        """As the kernel does, it stops at the first page that it fails to move."""
        statuses = []
        for page in addresses:
            tries[page] += 1
            if page == stuck or (page == busy and tries[page] < 3):
                break
            nodes[page] = 0 if page == shared else node
            statuses.append(-errno.EACCES if page == shared else node)
        return statuses + [libnuma.UNTRIED] * (len(addresses) - len(statuses))

    monkeypatch.setattr(libnuma, "move_pages", move_pages)
    monkeypatch.setattr(libnuma, "locate_pages", lambda _pid, addresses: [nodes[page] for page in addresses])
    assert page_mover._move_with_retries(1, list(nodes), 1) == (1, [stuck])
    assert (list(nodes.values()), tries[shared]) == ([0, 1, 1, 1, 1, 0], 1)
    nodes[6] = 0
    monkeypatch.setattr(page_mover, "LAST_PAUSES_S", ())
    assert (page_mover._move_with_retries(1, [stuck, 6], 1, last=True), nodes[6]) == ((0, [stuck]), 1)


@pytest.mark.parametrize("page", [2 * MIB, GIB])
@pytest.mark.parametrize("path", ["/dev/hugepages/qemu_back_mem.pc.ram.Ab3 (deleted)", "/memfd:ram (deleted)"])
def test_all_hugepages_move_to_a_pool_that_just_fits_them(monkeypatch, page, path):
    heap, arena = Mapping(GIB, GIB + 24 * MIB, "[heap]"), Mapping(2 * GIB, 3 * GIB, "")
    ring = Mapping(3 * GIB, 3 * GIB + 8192, "/memfd:vhost-log (deleted)", shared=True)
    ram = Mapping(8 * GIB, 8 * GIB + 4 * page, path, shared=True)
    nodes = defaultdict(int)

    def move_pages(_pid, addresses, node):
        nodes.update(dict.fromkeys(addresses, node))
        return [node] * len(addresses)

    monkeypatch.setattr(page_mover, "read_mappings", lambda *_: [heap, arena, ring, ram])
    monkeypatch.setattr(libnuma, "move_pages", move_pages)
    monkeypatch.setattr(libnuma, "locate_pages", lambda _pid, addresses: [nodes[address] for address in addresses])
    transfer = Transfer(1, ram.size // MIB, {0: None})
    page_mover._move_in_chunks(MoveRequest(0, identify("", os.getpid()), [transfer], page, 1e9, False), transfer)
    assert [nodes[address] for address in range(ram.start, ram.end, page)] == [1, 1, 1, 1]
