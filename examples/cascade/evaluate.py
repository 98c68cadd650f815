"""The cascade's accuracy and cost, beside each of its models alone.

    python evaluate.py                   # on messages.csv, which is model-written and only shows the idea
    python evaluate.py test.csv          # on BANKING77's test set; docs/pipelines.md says where that is

A third of the rows choose the threshold, and the others are reported. Run it again to resume.
"""

import argparse
import csv
import math
import random
import re
import tomllib
from pathlib import Path

import jetfarm

HERE = Path(__file__).parent
PIPELINE = (HERE / "pipeline.toml").read_text()
TOPICS = {
    "age_limit": "age",
    "terminate_account": "closure",
    "card_arrival": "delivery",
    "exchange_rate": "exchange",
    "change_pin": "PIN",
    "request_refund": "refund",
    "receiving_money": "salary",
    "lost_or_stolen_card": "theft",
}
THRESHOLDS = [step / 20 for step in range(21)]
TOLERANCE = 0.02  # of accuracy, that the cascade may lose against the large model


def sample(path):
    with open(path, newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row.get("category") in TOPICS]
    random.Random(0).shuffle(rows)
    return [{"text": row["text"].strip(), "label": TOPICS[row["category"]]} for row in rows]


def run(verb, rows, journal, **keywords):
    """Returns the rows with their new columns, and the run's tally.

    Each run has its own journal: a shared one would cancel the jobs that a kill had left to another run.
    """
    tallies = []
    done = verb(rows, config=HERE / "prices.toml", journal=journal, progress=tallies.append, **keywords)
    if failed := [row["error"] for row in done if row["error"]]:
        raise SystemExit(failed[0])
    return done, tallies[-1]


def cascade(rows, threshold, path):
    """With no threshold, both models see every row."""
    when = "" if threshold is None else f'when = "{{small.confidence}} < {threshold}"'
    path.write_text(re.sub(r"(?m)^when = .*", when, PIPELINE))
    return run(jetfarm.run, rows, path.with_suffix(".jetfarm"), pipeline=path)


def large_alone(rows, journal):
    step = tomllib.loads(PIPELINE)["steps"]["large"]
    return run(
        jetfarm.score, rows, journal, best_text=True, **{key: step[key] for key in ("model", "prompt", "choices")}
    )


def accuracy(rows, column):
    return sum(row[column] == row["label"] for row in rows) / len(rows)


def choose_threshold(rows):
    """The lowest, and so the cheapest, that is nearly as accurate as the large model."""
    for threshold in THRESHOLDS:
        answers = [row["large.best_text" if row["small.confidence"] < threshold else "small.best_text"] for row in rows]
        right = sum(answer == row["label"] for answer, row in zip(answers, rows, strict=True))
        if right / len(rows) >= accuracy(rows, "large.best_text") - TOLERANCE:
            break
    return threshold


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", default=HERE / "messages.csv", help="CSV with `text` and `category`")
    parser.add_argument("--folder", type=Path, default="cascade", help="for the journals")
    given = parser.parse_args()
    try:
        rows = sample(given.data)
    except OSError as error:
        parser.error(f"Cannot read {given.data}: {error.strerror}.")
    if len(rows) < 3:
        parser.error(f"It needs at least 3 rows in the categories {', '.join(TOPICS)}.")
    tuning, reported = rows[: len(rows) // 3], rows[len(rows) // 3 :]
    given.folder.mkdir(parents=True, exist_ok=True)

    threshold = choose_threshold(cascade(tuning, None, given.folder / "tuning.toml")[0])
    done, tally = cascade(reported, threshold, given.folder / "cascade.toml")
    alone, tally_alone = large_alone(reported, given.folder / "large.jetfarm")

    small, large, _ = tally.steps
    print(f"The threshold {threshold} was chosen on {len(tuning)} rows. On {len(reported)} others:\n")
    print(f"{'':<12} {'Accuracy':>8} {'Standard error':>15} {'Cost':>10} {'To the large model':>20}")
    for name, share, cost, count in (
        ("Small alone", accuracy(done, "small.best_text"), small.cost, 0),
        ("Large alone", accuracy(alone, "best_text"), tally_alone.cost, len(reported)),
        ("Cascade", accuracy(done, "topic.output"), tally.cost, large.done),
    ):
        error = math.sqrt(share * (1 - share) / len(reported))
        print(f"{name:<12} {share:>8.1%} {error:>15.1%} {cost:>10.6f} {count:>20}")


if __name__ == "__main__":
    main()
