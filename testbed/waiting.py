import time


def wait_for(condition, what, seconds=60, interval=0.2):
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what() if callable(what) else what}"
        time.sleep(interval)
    return result
