"""Where a scored answer starts in a chat. Nothing here imports a tokenizer, so that every engine follows one rule.

The context is exactly a chat job's prompt, closing line break included, since that is what the model answers from.
"""

from jetfarm.protocol.bodies import Message

_ANSWER = "Hello"
PROBE = (Message("user", "Hi"), Message("assistant", _ANSWER))


def gap_of(asked: str, answered: str) -> str:
    """The spaces that a template leaves out of its generation prompt, and puts before an answer, as Llama 2's does.

    `asked` is the probe's question with the generation prompt, and `answered` the whole probe without it.
    """
    gap = answered.removeprefix(asked).partition(_ANSWER)[0]
    return gap if gap.isspace() else ""


def spelled(choice: str, gap: str) -> str:
    return choice if choice[0].isspace() else gap + choice


def beyond(context: list[int], joined: list[int]) -> list[int]:
    """A choice's tokens in place; none if it merges with the context, whose tokens the model cannot take back."""
    return joined[len(context) :] if joined[: len(context)] == context else []
