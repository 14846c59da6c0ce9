"""The one error that reaches users as a message and not as a traceback."""

import errno

# What a network file system returns while its server is unreachable.
TRANSIENT_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN)
FULL_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT)
TORCH_WRITE_FAILURES = ("unexpected pos", "file write failed")


class UserError(Exception):
    """Something the user can fix. The message names the cause and the fix."""


class PassingError(UserError):
    """It need not happen again, so a Slurm job is requeued after it."""


def is_disk_full(error: BaseException | None) -> bool:
    if error is None:
        return False
    # torch.save hides the error number.
    is_torchs = isinstance(error, RuntimeError) and any(text in str(error) for text in TORCH_WRITE_FAILURES)
    return is_torchs or getattr(error, "errno", None) in FULL_DISK_ERRORS or is_disk_full(error.__cause__)


def is_transient(error: BaseException | None) -> bool:
    """Whether a retry might succeed."""
    if error is None:
        return False
    is_passing = isinstance(error, PassingError) or getattr(error, "errno", None) in TRANSIENT_ERRORS
    return is_passing or is_transient(error.__cause__ or error.__context__)


def could_not_write(path: object, error: OSError) -> UserError:
    advice = " To go on, free some space and run the same command again." if is_disk_full(error) else ""
    return UserError(f"Could not write {path}: {error.strerror or error}.{advice}")


def not_utf8(path: object, error: UnicodeDecodeError) -> UserError:
    nearby = error.object[max(error.start - 20, 0) : error.end + 20]
    return UserError(f"{path} is not valid UTF-8 text, at {nearby!r}. Save it as UTF-8, or convert it with iconv.")
