"""`make demo`: start a farm, answer a file of questions and a request to the API, and show the bill."""

import json
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Iterable
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).resolve().parent


def jetfarm(home: str, *arguments: str) -> list[str]:
    print(f"\n$ jetfarm {shlex.join(arguments)}".replace(f"{HERE}/", "examples/"), flush=True)
    return [sys.executable, "-m", "jetfarm", *arguments, "--home", home]


def ask_gateway(home: str, api: str) -> None:
    """Any client of OpenAI's API would do, with `api` as its base URL."""
    created = subprocess.run(jetfarm(home, "keys", "create", "--tenant", "acme"), check=True, stdout=subprocess.PIPE)
    question = {"role": "user", "content": "What is the capital of Italy?"}
    body = json.dumps({"model": MODEL, "messages": [question], "temperature": 0, "max_tokens": 16})
    url = f"{api}/chat/completions"
    print(f'\n$ curl {url} -H "Authorization: Bearer $KEY" --json {shlex.quote(body)}', flush=True)
    headers = {"Authorization": f"Bearer {created.stdout.decode().strip()}", "Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, body.encode(), headers)) as response:
        print(json.dumps(json.load(response)["choices"][0]["message"]))


def relay(log: Iterable[str]) -> str | None:
    """Show the farm's log up to its `ready`, and return the URL of its API."""
    api = None
    for line in log:
        if line == "ready\n":
            return api
        print(line, end="", file=sys.stderr)
        if line.startswith("OpenAI's API is at"):
            api = line.split()[-1].rstrip(".")
    return None


def use_farm(home: str, api: str) -> None:
    def run(*arguments: str) -> None:
        subprocess.run(jetfarm(home, *arguments), check=True)

    answers = Path(home) / "answers.jsonl"
    template = ["--prompt", "{question}", "--system", "Answer in one short sentence.", "--max-tokens", "48"]
    run("run", str(HERE / "questions.jsonl"), "-o", str(answers), "--model", MODEL, *template)
    for row in map(json.loads, answers.read_text("utf-8").splitlines()):
        print(f"  {row['question']:<42}{' '.join(row['output'].split())[:74]}")
    run("submit", "--model", MODEL, "--temperature", "0", "--max-tokens", "48", "Write one sentence about a farm.")
    ask_gateway(home, api)
    run("status")
    run("usage", "--by", "tenant", "--csv")
    run("usage", "--by", "model")


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="jetfarm-demo-") as home:
        up = jetfarm(home, "up", "--model", MODEL, "--config", str(HERE / "prices.toml"), "--port=0", "--nats-port=0")
        print(
            "Starting NATS, a dispatcher, a ledger, a gateway and a worker.\n"
            "The first run downloads the model (270 MB).",
            flush=True,
        )
        with subprocess.Popen(up, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as farm:
            try:
                if not farm.stdout or not (api := relay(farm.stdout)):
                    return farm.wait()
                threading.Thread(target=relay, args=[farm.stdout]).start()
                use_farm(home, api)
            except KeyboardInterrupt:
                return 130
            except subprocess.CalledProcessError as error:
                return error.returncode
            finally:
                farm.send_signal(signal.SIGINT)
                farm.wait()
    return 0


if __name__ == "__main__":
    sys.exit(main())
