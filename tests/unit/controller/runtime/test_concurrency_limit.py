from controller.runtime.scheduling.concurrency_limit import NARROWEST, WIDEST, Window


def width_against(cores, round_trip, window=None):
    """Keep the window full, on a server that takes 4 ms a write and has this many cores."""
    window = window or Window()
    window.observe(round_trip + 0.004, in_flight=1)
    for _ in range(2000):
        window.observe(round_trip + 0.004 * max(1, window.width / cores), window.width)
    return window.width


def test_it_settles_where_the_server_starts_to_queue():
    assert width_against(cores=2, round_trip=0) in (5, 6, 7)
    assert width_against(cores=64, round_trip=0.02) == WIDEST


def test_it_narrows_under_overload_and_gets_used_to_a_slower_server():
    now = 0.0
    window = Window(clock=lambda: now)
    assert width_against(64, 0, window) == WIDEST
    assert width_against(64, 0.1, window) == NARROWEST
    for _ in range(2):
        now += 31
        width = width_against(64, 0.1, window)
    assert width == WIDEST


def test_unused_room_does_not_widen_it():
    window = Window()
    before = window.width
    for _ in range(100):
        window.observe(0.004, in_flight=1)
    assert window.width == before
