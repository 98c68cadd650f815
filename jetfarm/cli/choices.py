"""The choices that `score` and `compare` take for every row."""

import re
from pathlib import Path

import msgspec

from jetfarm.errors import BadInput
from jetfarm.protocol import limits


def listed_choices(typed: str | None, path: Path | None, column: str | None) -> list[str] | None:
    """None if each row has its own."""
    if sum(each is not None for each in (typed, path, column)) > 1:
        raise BadInput("Pass only one of --choices, --choices-file and --choices-column.")
    if typed is not None and not all(typed.split(",")):
        raise BadInput("--choices holds an empty choice. Check for a stray comma.")
    return _read(path) if path else None if typed is None else typed.split(",")


def _read(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(limits.BODY_BYTES + 1)
        if len(data) > limits.BODY_BYTES:
            raise BadInput(f"{path} is over the limit of {limits.BODY_BYTES:,} bytes.")
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if path.suffix.lower() == ".json" or re.match(r'\s*\[\s*"', text):
            choices = msgspec.json.decode(text, type=list[str])
        else:
            choices = [line for line in re.split(r"\r\n|\r|\n", text) if line.strip()]
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8. Save it as that.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not a JSON list of texts: {error}.") from None
    if not choices or not all(choices):
        raise BadInput(f"{path} holds {'an empty' if choices else 'no'} choice.")
    return choices
