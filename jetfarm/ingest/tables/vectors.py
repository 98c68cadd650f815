"""An embedding as JSON."""

import msgspec


def vector_json(vector: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(vector))
