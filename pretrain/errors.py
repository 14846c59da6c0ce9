"""The one error that reaches users as a message and not as a traceback."""

import errno

# What a network file system gives while a server is away.
TRANSIENT_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN)


class UserError(Exception):
    """Something the user can put right. The message names the cause and the cure."""


def is_transient(error: BaseException | None) -> bool:
    """Whether the error comes of a fault that another try may not meet."""
    if error is None:
        return False
    return getattr(error, "errno", None) in TRANSIENT_ERRORS or is_transient(error.__cause__ or error.__context__)
