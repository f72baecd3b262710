"""Commands that manage the users of the web app."""

import sys
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

import typer

from db.states import UserRole
from node.cli.console import (
    DEFAULT_CONFIG,
    AsJson,
    Config,
    open_site,
    print_json,
    print_message,
    print_table,
    print_value,
)

app = typer.Typer(no_args_is_help=True, help="Logins and tokens.\n\nExample: glionode users add reader --role reviewer")
UserName = Annotated[str, typer.Argument(help="The user's name.")]
_ROLE_HELP = "A viewer reads, a reviewer also changes, and an admin manages. A sender only stores images, by STOW-RS."
RoleOption = Annotated[UserRole, typer.Option(case_sensitive=False, help=_ROLE_HELP)]
FromStdin = Annotated[bool, typer.Option("--password-stdin", help="Read the password instead of generating it.")]


def _get_password(from_stdin: bool) -> str:
    from node.admin.users import generate_password

    if not from_stdin:
        return generate_password()
    if sys.stdin.isatty():
        return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))
    return sys.stdin.readline().rstrip("\r\n")


@app.command("add")
def add_user(
    name: UserName,
    role: RoleOption = UserRole.VIEWER,
    from_stdin: FromStdin = False,
    as_json: AsJson = False,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Add a user, and print a random password.

    Example: glionode users add reader --role reviewer
    """
    from node.admin.users import add_user

    add_user(open_site(config), name, role, password := _get_password(from_stdin))
    if not from_stdin:
        print_value("password", password, as_json)


@app.command("list")
def list_users(as_json: AsJson = False, config: Config = DEFAULT_CONFIG) -> None:
    """List the users.

    Example: glionode users list
    """
    from node.admin.users import list_users

    rows = [asdict(user) for user in list_users(open_site(config))]
    if as_json:
        print_json(rows)
    else:
        print_table(rows, {"name": "Name", "role": "Role"})


@app.command("password")
def reset_password(
    name: UserName, from_stdin: FromStdin = False, as_json: AsJson = False, config: Config = DEFAULT_CONFIG
) -> None:
    """Give a user a new random password, and print it. This revokes their sessions and tokens.

    Example: glionode users password admin
    """
    from node.admin.users import update_user

    update_user(open_site(config), name, password=(new_password := _get_password(from_stdin)))
    if not from_stdin:
        print_value("password", new_password, as_json)


@app.command("role")
def set_role(
    name: UserName, to: Annotated[UserRole, typer.Argument(case_sensitive=False)], config: Config = DEFAULT_CONFIG
) -> None:
    """Change a user's role.

    Example: glionode users role reader admin
    """
    from node.admin.users import update_user

    update_user(open_site(config), name, role=to)


@app.command("token")
def create_token(
    name: UserName,
    days: Annotated[int, typer.Option(min=1, max=3650, help="The token's lifetime.")] = 365,
    revoke: Annotated[bool, typer.Option("--revoke", help="Revoke the user's tokens and sessions instead.")] = False,
    as_json: AsJson = False,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Print a new token for the API, with the user's role. It cannot be shown again.

    Example: glionode users token reader
    """
    from node.admin.users import issue_token, revoke_tokens

    if revoke:
        revoke_tokens(open_site(config), name)
        print_message("Revoked.")
    else:
        print_value("token", issue_token(open_site(config), name, timedelta(days=days), is_session=False), as_json)


@app.command("remove")
def remove_user(name: UserName, config: Config = DEFAULT_CONFIG) -> None:
    """Remove a user. The audit trail and their corrections keep the name.

    Example: glionode users remove reader
    """
    from node.admin.users import remove_user

    remove_user(open_site(config), name)
