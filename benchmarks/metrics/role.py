"""A role with its recording on or off: `python -m benchmarks.metrics.role on|off ROLE FLAGS`.

The worker's engine does nothing, so that metrics weigh as much as they ever can.
"""

import math
import sys
from pathlib import Path

from benchmarks.load.engine import IdleEngine
from benchmarks.load.jobs import MODEL
from jetfarm.__main__ import main
from jetfarm.cli import loop, roles
from jetfarm.cli.place import Place
from jetfarm.db import figures as ledger
from jetfarm.dispatcher import figures as dispatcher
from jetfarm.workers import figures as worker


def patch_out() -> None:
    for module in (ledger, dispatcher, worker):
        for name in [name for name in vars(module.Figures) if name.startswith("note")]:
            setattr(module.Figures, name, lambda *_: None)


if __name__ == "__main__":
    if sys.argv.pop(1) == "off":
        patch_out()
    if sys.argv[1] == "worker":
        flags = dict(flag.removeprefix("--").split("=", 1) for flag in sys.argv[2:])
        place = Place(Path(flags["home"]), flags["nats"], flags["db"], Path(flags["config"]))
        loop.run(
            roles.serve_worker(
                place,
                "127.0.0.1",
                0,
                MODEL,
                lambda config: IdleEngine(config.worker.slots, math.inf),
                hourly_nanos=10**9,
            )
        )
    else:
        main()
