import json
import os
import subprocess
import sys
from datetime import datetime

NOISY = """
import logging, sys, threading, warnings
from jetfarm.cli.loop import exit_after

def command():
    import huggingface_hub.utils.logging as hub  # it adds a handler of its own, and propagates too
    hub.get_logger("huggingface_hub.x").warning("At https://me:hunter22@host/ with Bearer sk-0123456789")
    logging.getLogger("jetfarm.x").info("two\\nlines\\u2028\\ud800")
    logging.getLogger("jetfarm.x").debug("unseen")
    logging.getLogger("other").error("%d", "misfit")
    warnings.warn("old")
    print("printed", file=sys.stderr)
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    raise KeyError("uncaught")

exit_after(command, "worker")
"""


def python(*arguments, **env):
    return subprocess.run([sys.executable, *arguments], env=os.environ | env, capture_output=True, text=True)


def test_all_that_a_process_says_is_one_object_a_line():
    lines = [json.loads(line) for line in python("-c", NOISY, JETFARM_LOG_FORMAT="json").stderr.splitlines()]
    assert {line["role"] for line in lines} == {"worker"}
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    hub, ours, misfit, warning, printed, thread, uncaught = lines
    assert (hub["level"], hub["message"]) == ("warning", "At https://***@host/ with Bearer ***")
    assert (ours["message"], misfit["message"], printed["message"]) == ("two\nlines\u2028\ud800", "%d", "printed")
    assert "UserWarning: old" in warning["message"]
    assert thread["traceback"].endswith("ZeroDivisionError: division by zero")
    assert (uncaught["level"], uncaught["traceback"].splitlines()[-1]) == ("critical", "KeyError: 'uncaught'")


def test_a_role_that_cannot_start_says_why_in_json_and_lacks_no_exporter_silently(tmp_path):
    env = {"JETFARM_LOG_FORMAT": "json", "OTEL_TRACES_EXPORTER": "pigeon"}
    done = python("-m", "jetfarm", "dispatcher", f"--home={tmp_path}", **env)
    exporter, last = map(json.loads, done.stderr.splitlines())
    assert "'pigeon', which is not installed" in exporter["message"]
    assert (done.returncode, last["level"], last["role"]) == (1, "error", "dispatcher")
    assert last["message"].startswith("No farm is running")


def test_an_unknown_format_is_refused():
    done = python("-m", "jetfarm", "status", JETFARM_LOG_FORMAT="xml")
    assert (done.returncode, done.stderr) == (2, "jetfarm: JETFARM_LOG_FORMAT is 'xml'. Set it to text or json.\n")


def test_an_unknown_level_is_refused_in_the_format_asked_for():
    done = python("-m", "jetfarm", "status", JETFARM_LOG="verbose", JETFARM_LOG_FORMAT="json")
    assert done.returncode == 2
    assert json.loads(done.stderr)["message"].startswith("JETFARM_LOG is 'verbose'. Set it to debug")


def test_nobody_imports_opentelemetry_unasked():
    program = (
        "import sys, jetfarm.cli.main, jetfarm.cli.roles, jetfarm.dispatcher.service;"
        "from jetfarm.telemetry import spans; spans.start('worker'); spans.current();"
        "print(any(name.startswith('opentelemetry') for name in sys.modules))"
    )
    assert python("-c", program).stdout == "False\n"
