import os

from jetfarm.cli import processes


def test_a_child_that_keeps_dying_waits_twice_as_long_each_time_up_to_a_limit(monkeypatch):
    now_s, waits = 0.0, []
    monkeypatch.setattr(processes, "time", type("Clock", (), {"monotonic": lambda: now_s}))
    with processes.Family() as family:
        child = family.start("child", ["false"], os.environ)
        for _ in range(8):
            dead, died_s = child.process, now_s
            dead.wait()
            child.revive()
            while child.process is dead:
                now_s += 0.25
                child.revive()
            waits.append(now_s - died_s)
    assert waits == [0.5, 1, 2, 4, 8, 16, 30, 30]
