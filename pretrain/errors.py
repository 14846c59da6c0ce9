"""The one error that reaches users as a message and not as a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the cure."""
