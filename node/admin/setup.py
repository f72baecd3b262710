"""Creation of a new site."""

from collections.abc import Callable
from pathlib import Path

from db.states import UserRole
from node.admin.users import add_user, generate_password, list_users
from node.settings import CONFIG_FILENAME
from node.settings.model_names import (
    DEFAULT_BRAIN_MODEL,
    DEFAULT_TUMOUR_MODEL,
    OFFLINE_BRAIN_MODEL,
    OFFLINE_TUMOUR_MODEL,
)
from node.site import Site
from pipelines.errors import SetupError

INITIAL_USER_NAME = "admin"
_CONFIG_TEMPLATE = """\
data_dir = "data"                 # relative to this file

[listener]
ae_title = "GLIONODE"
host = "127.0.0.1"                # any other address needs allowed_callers
port = 11112
quiet_seconds = 30                # four usable series and no new image for this long: start
# allowed_callers = ["PACS"]

[models]
brain = "{brain}"
tumour = "{tumour}"
device = "auto"                   # a GPU where there is one
mirroring = {mirroring:5}                 # 8 times the work; volumes with and without it are not compared

# Where results go. Remove the # signs, and repeat the block for each further destination.
# [[destinations]]
# name = "pacs"
# ae_title = "PACS"
# host = "127.0.0.1"
# port = 4242

[web]
host = "127.0.0.1"                # any other address needs TLS
port = 8080
"""


def create_site(directory: Path, install_model: Callable[[str], None] | None) -> tuple[Path, str | None]:
    """Create a site in `directory`. Return its configuration file and the initial user's password.

    The password is None if the database already has users. If `install_model` is None, the offline models are
    configured.
    """
    config = directory / CONFIG_FILENAME
    if config.exists():
        raise SetupError(f"{config} exists already, and was left as it is. Edit it, or choose another directory.")
    brain, tumour, mirroring = OFFLINE_BRAIN_MODEL, OFFLINE_TUMOUR_MODEL, False
    if install_model:
        install_model(brain := DEFAULT_BRAIN_MODEL)
        install_model(tumour := DEFAULT_TUMOUR_MODEL)

        from pipelines.inference.runners import select_device

        mirroring = select_device().type == "cuda"  # stored, so that a hardware change cannot alter it
    directory.mkdir(parents=True, exist_ok=True)
    config.write_text(_CONFIG_TEMPLATE.format(brain=brain, tumour=tumour, mirroring=str(mirroring).lower()))
    if list_users(site := Site.open(config)):
        return config, None
    add_user(site, INITIAL_USER_NAME, UserRole.ADMIN, password := generate_password())
    return config, password
