import errno
from collections import Counter

from vnuioa.host.memory import libnuma
from vnuioa.managers.memory import page_mover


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
