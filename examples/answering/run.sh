#!/bin/sh
# Embed a handbook, and answer questions from it. The files go to a folder of your choice. Run it again to resume.
set -eu
here=$(dirname "$0")
folder=${1:-answering}
mkdir -p "$folder"
[ -e "$folder/pipeline.toml" ] || cp "$here/pipeline.toml" "$folder"
jetfarm embed "$here/handbook.csv" -o "$folder/vectors.jsonl" --config "$here/prices.toml" \
    --model sentence-transformers/all-MiniLM-L6-v2 --prompt '{text}'
exec jetfarm run "$here/questions.csv" -o "$folder/answers.csv" --config "$here/prices.toml" \
    --pipeline "$folder/pipeline.toml"
