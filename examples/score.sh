#!/bin/sh
# Score two labels for each review in a file. With no farm running, the command starts its own.
# Each choice follows the prompt as raw text, hence the space before it.
set -eu
output=${1:-scored.jsonl}
jetfarm score "$(dirname "$0")/reviews.jsonl" -o "$output" \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --choices ' positive, negative' \
    --prompt 'Review: I love it.
Sentiment: positive

Review: A waste of money.
Sentiment: negative

Review: {review}
Sentiment:'
cat "$output"
