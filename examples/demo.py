"""`make demo`: start a farm, answer a file of questions, and show the bill. Every step is an ordinary command."""

import json
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).resolve().parent


def jetfarm(home: str, *arguments: str) -> list[str]:
    print(f"\n$ jetfarm {shlex.join(arguments)}".replace(f"{HERE}/", "examples/"), flush=True)
    return [sys.executable, "-m", "jetfarm", *arguments, "--home", home]


def use_farm(home: str) -> None:
    def run(*arguments: str) -> None:
        subprocess.run(jetfarm(home, *arguments), check=True)

    answers = Path(home) / "answers.jsonl"
    template = ["--prompt", "{question}", "--system", "Answer in one short sentence.", "--max-tokens", "48"]
    run("run", str(HERE / "questions.jsonl"), "-o", str(answers), "--model", MODEL, *template)
    for row in map(json.loads, answers.read_text("utf-8").splitlines()):
        print(f"  {row['question']:<42}{' '.join(row['output'].split())[:74]}")
    run("submit", "--model", MODEL, "--temperature", "0", "--max-tokens", "48", "Write one sentence about a farm.")
    run("status")
    run("usage", "--by", "model")


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="jetfarm-demo-") as home:
        up = jetfarm(home, "up", "--model", MODEL, "--config", str(HERE / "prices.toml"), "--port=0", "--nats-port=0")
        print(
            "Starting NATS, a dispatcher, a ledger and a worker. The first run downloads the model (270 MB).",
            flush=True,
        )
        with subprocess.Popen(up, stdout=subprocess.PIPE, text=True) as farm:
            try:
                if not farm.stdout or farm.stdout.readline() != "ready\n":
                    return farm.wait()
                use_farm(home)
            except KeyboardInterrupt:
                return 130
            except subprocess.CalledProcessError as error:
                return error.returncode
            finally:
                farm.send_signal(signal.SIGINT)
    return 0


if __name__ == "__main__":
    sys.exit(main())
