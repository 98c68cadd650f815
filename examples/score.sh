#!/bin/sh
# Score two endings for each review in a file. With no farm running, the command starts its own.
# Each choice follows the prompt as raw text, hence the space before it.
set -eu
output=${1:-scored.jsonl}
jetfarm score "$(dirname "$0")/reviews.jsonl" -o "$output" \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --prompt 'Review: "{review}" In short, the product is' \
    --choices ' great, terrible'
cat "$output"
