"""The cascade's accuracy and cost, beside each of its models alone.

    python evaluate.py                   # on messages.csv, which is model-written and only shows the idea
    python evaluate.py test.csv          # on BANKING77's test set; docs/pipelines.md says where that is

A third of the rows choose the threshold, and the others are reported. Run it again to resume.
"""

import argparse
import csv
import random
import re
import tempfile
from pathlib import Path

import jetfarm

HERE = Path(__file__).parent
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


def sample(path, count):
    with open(path, newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["category"] in TOPICS]
    random.Random(0).shuffle(rows)
    return [{"text": row["text"].strip(), "label": TOPICS[row["category"]]} for row in rows[:count]]


def run(rows, threshold, journal):
    """Returns the rows with their new columns, and each step's cost. With no threshold, both models see every row."""
    when = "" if threshold is None else f'when = "{{small.confidence}} < {threshold}"'
    tallies = []
    with tempfile.TemporaryDirectory() as folder:
        pipeline = Path(folder, "pipeline.toml")
        pipeline.write_text(re.sub(r"(?m)^when = .*", when, (HERE / "pipeline.toml").read_text()))
        done = jetfarm.run(
            rows, pipeline=pipeline, config=HERE / "prices.toml", journal=journal, progress=tallies.append
        )
    if failed := [row["error"] for row in done if row["error"]]:
        raise SystemExit(failed[0])
    return done, {step.name: step.cost for step in tallies[-1].steps}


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
    parser.add_argument("--rows", type=int, default=240)
    parser.add_argument("--journal", default="cascade.jetfarm")
    given = parser.parse_args()
    rows = sample(given.data, given.rows)
    if len(rows) < 3:
        parser.error(f"It needs at least 3 rows in the categories {', '.join(TOPICS)}.")
    tuning, reported = rows[: len(rows) // 3], rows[len(rows) // 3 :]

    threshold = choose_threshold(run(tuning, None, given.journal)[0])
    cascade, cost = run(reported, threshold, given.journal)
    both, cost_alone = run(reported, None, given.journal)  # the journal has the cascade's answers, and their bills

    passed_on = sum(row["topic.source"] == "large.best_text" for row in cascade)
    print(f"The threshold {threshold} was chosen on {len(tuning)} rows. On {len(reported)} others:\n")
    print(f"{'':<12} {'Accuracy':>8} {'Cost':>10} {'To the large model':>20}")
    for name, share, spent, count in (
        ("Small alone", accuracy(both, "small.best_text"), cost_alone["small"], 0),
        ("Large alone", accuracy(both, "large.best_text"), cost_alone["large"], len(reported)),
        ("Cascade", accuracy(cascade, "topic.output"), sum(cost.values()), passed_on),
    ):
        print(f"{name:<12} {share:>8.1%} {spent:>10.6f} {count:>20}")


if __name__ == "__main__":
    main()
