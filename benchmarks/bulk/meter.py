"""`python meter.py COMMAND...` runs it, and prints its exit status, seconds, CPU seconds and peak bytes as JSON.

A process's peak counts what its parent held when it was started, so the parent must be as small as this one.
"""

import json
import os
import sys
import time

if __name__ == "__main__":
    began_s = time.perf_counter()
    pid = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
    _, status, usage = os.wait4(pid, 0)
    seconds = time.perf_counter() - began_s
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([os.waitstatus_to_exitcode(status), seconds, usage.ru_utime + usage.ru_stime, peak_bytes]))
