"""The one error that reaches users as a message and not as a traceback."""

import errno

# What a network file system returns while its server is unreachable.
TRANSIENT_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN)


class UserError(Exception):
    """Something the user can fix. The message names the cause and the fix."""


def is_transient(error: BaseException | None) -> bool:
    """Whether a retry might succeed."""
    if error is None:
        return False
    return getattr(error, "errno", None) in TRANSIENT_ERRORS or is_transient(error.__cause__ or error.__context__)


def could_not_write(path: object, error: OSError) -> UserError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    advice = " To go on, free some space and run the same command again." if full else ""
    return UserError(f"Could not write {path}: {error.strerror or error}.{advice}")


def not_utf8(path: object, error: UnicodeDecodeError) -> UserError:
    nearby = error.object[max(error.start - 20, 0) : error.end + 20]
    return UserError(f"{path} is not valid UTF-8 text, at {nearby!r}. Save it as UTF-8, or convert it with iconv.")
