"""The findings, for a person or a program."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from jetfarm.protocol.findings import Finding


def is_sound(findings: Sequence[Finding]) -> bool:
    return all(finding.status != "fail" for finding in findings)


def as_json(findings: Sequence[Finding]) -> str:
    return msgspec.json.encode({"ok": is_sound(findings), "checks": findings}).decode()


def as_text(findings: Sequence[Finding]) -> str:
    width, lines = max(len(finding.check) for finding in findings), []
    for finding in findings:
        status = finding.status.upper() if finding.status == "fail" else finding.status
        lines.append(f"{status:<6}{finding.check:<{width}}  {_printable(finding.detail)}")
        if finding.fix:
            lines.append(f"{'':<{width + 8}}Fix: {_printable(finding.fix)}")
    counts = Counter(finding.status for finding in findings)
    return "\n".join([*lines, "", f"{counts['ok']} passed, {counts['warn']} warned, {counts['fail']} failed."])


def _printable(text: str) -> str:
    """A server's words must not reach the terminal as commands."""
    return "".join(char if char.isprintable() else " " for char in text)
