"""What the doctor reports."""

from typing import Literal, NamedTuple

from attn_dispatch.dispatch.remedies import remedy

# "absent" is not installed, or not for this machine. Only "broken" fails the command.
# "pending" is a backend that awaits a process of its own. Its detail is then its package.
Status = Literal["ok", "absent", "warning", "broken", "pending"]
Section = Literal["machine", "config", "backends"]

LONGEST_ERROR = 600  # characters


class Finding(NamedTuple):
    section: Section
    subject: str
    status: Status
    detail: str
    cause: str | None = None
    fix: str | None = None


def failure(section: Section, subject: str, error: BaseException | str, package: str) -> Finding:
    """A finding from an error, with its cause and fix where the text is a known one."""
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    cause, fix = remedy(text, subject, package)
    detail = " ".join(text.split())
    if len(detail) > LONGEST_ERROR:  # a compiler's verdict comes last
        detail = f"{detail[: LONGEST_ERROR // 2]} ... {detail[-LONGEST_ERROR // 2 :]}"
    status: Status = "warning" if "out of memory" in text else "broken"
    return Finding(section, subject, status, detail, cause, fix)
