"""Commands that manage the model store."""

import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli.console import DEFAULT_CONFIG, AsJson, print_json, print_message, print_table, show_progress
from node.settings.model_names import DEFAULT_BRAIN_MODEL, DEFAULT_TUMOUR_MODEL

if TYPE_CHECKING:
    from node.settings import ModelSettings, Settings

app = typer.Typer(no_args_is_help=True, help="List, install and add models.\n\nExample: glionode models list")
OptionalConfig = Annotated[
    Path | None, typer.Option(dir_okay=False, help="A node's configuration file. [default: ./glionode.toml, if any]")
]
Replace = Annotated[bool, typer.Option("--replace", help="Replace an installed model of that name.")]


def load_optional_settings(config: Path | None) -> Settings:
    """Load the settings from `config`, or else from ./glionode.toml if it exists, or else the defaults."""
    from node.settings import load_settings

    return load_settings(config or (DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else None))


def split_list(text: str) -> list[str]:
    """Split `text` at whitespace, commas and semicolons."""
    return re.findall(r"[^\s,;]+", text)


@app.command("list")
def list_models(as_json: AsJson = False, config: OptionalConfig = None) -> None:
    """List the installed and installable models, with their licences.

    Example: glionode models list
    """
    from node.models.store import ModelStore

    rows = ModelStore(load_optional_settings(config).models.directory).list_models()
    if as_json:
        print_json(rows)
        return
    headings = {key: key.capitalize() for key in ("name", "kind", "installed", "channels", "labels", "licence")}
    print_table([row | {"installed": "yes" if row["installed"] else "no"} for row in rows], headings)


@app.command("install")
def install_models(
    names: Annotated[
        list[str] | None, typer.Argument(help="hd-bet, hd-glio or brats2024. [default: the first two]")
    ] = None,
    archive: Annotated[
        Path | None,
        typer.Option("--from", exists=True, dir_okay=False, help="The upstream zip file, downloaded elsewhere."),
    ] = None,
    members: Annotated[str, typer.Option(help="The ensemble members, such as nnunet,mednext.")] = "",
    checksum: Annotated[str, typer.Option(help="The archive's expected checksum: md5:... or sha256:...")] = "",
    replace: Replace = False,
    config: OptionalConfig = None,
) -> None:
    """Download, verify and test published models. Repeating the command resumes a download.

    Example: glionode models install hd-glio --from hd_glio_v2_params.zip
    """
    from node.models.catalogue import CATALOGUE

    if archive and not names:
        names = [name for name, published in CATALOGUE.items() if published.file_name == archive.name]
    if (archive or checksum or members) and len(names or []) != 1:
        raise typer.BadParameter(f"Name the one model that it is for: {', '.join(CATALOGUE)}.")
    names = [name.casefold() for name in names or (DEFAULT_BRAIN_MODEL, DEFAULT_TUMOUR_MODEL)]
    if unknown := set(names) - CATALOGUE.keys():
        raise typer.BadParameter(f'"{min(unknown)}" is not one of {", ".join(CATALOGUE)}.')
    if checksum and not re.fullmatch(r"(?i)md5:[0-9a-f]{32}|sha256:[0-9a-f]{64}", checksum):
        raise typer.BadParameter("Write md5: and 32 digits, or sha256: and 64.", param_hint="--checksum")
    settings = load_optional_settings(config).models
    for name in names:
        install_published_model(name, settings, archive, split_list(members), checksum, replace=replace)


def install_published_model(
    name: str,
    settings: ModelSettings,
    archive: Path | None = None,
    members: list[str] | None = None,
    checksum: str = "",
    *,
    replace: bool = False,
) -> None:
    """Print the terms of the catalogue model `name` and install it, from `archive` if given.

    An installed model is kept unless `replace` is set. `members` selects ensemble members, and `checksum` overrides the
    catalogue's.
    """
    from node.models.catalogue import CATALOGUE
    from node.models.install import install_model
    from node.models.store import ModelStore

    manifest = CATALOGUE[name].manifest
    print_message(f"Terms of {name}: {manifest.licence}. Please cite {manifest.citation}.")
    if ModelStore(settings.directory).has_model(name) and not replace:
        print_message(f"{name} is installed already. `glionode models install {name} --replace` reinstalls it.")
        return
    with show_progress() as on_progress:
        install_model(name, settings, on_progress, archive=archive, members=members or (), checksum=checksum)
    print_message(f"Installed {name} in {settings.directory}.")


@app.command("add")
def add_model(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Contains plans.json and fold_*.")],
    name: Annotated[str, typer.Option(help="Up to 32 letters, digits, dots and dashes. [default: FOLDER's]")] = "",
    channels: Annotated[str, typer.Option(help="The input channels in order, such as t1c,t1,flair,t2.")] = "",
    label: Annotated[
        list[str] | None, typer.Option(help="NAME=ce, or ne, core, cavity or none. NAME can be the value. Repeatable.")
    ] = None,
    orientation: Annotated[str | None, typer.Option(help="The training images' orientation. [default: LPS]")] = None,
    stripped: Annotated[
        bool | None, typer.Option("--stripped/--with-skull", help="Its training images. [default: as its plans imply]")
    ] = None,
    licence: Annotated[str | None, typer.Option(help="The model's licence.")] = None,
    citation: Annotated[str | None, typer.Option(help="The publication to cite.")] = None,
    replace: Replace = False,
    config: OptionalConfig = None,
) -> None:
    """Add a results directory of nnU-Net v2 or `glionode train`. Common channel and label names are recognised.

    Example: glionode models add results/ --name meningioma --channels t1c --label gtv=ce
    """
    from node.models.catalogue import CATALOGUE
    from node.models.store import ModelStore
    from pipelines.inference.manifest import MANIFEST_FILE, read_manifest

    if not all("=" in pair for pair in label or []):
        raise typer.BadParameter("Write NAME=ce, or ne, core, cavity or none.", param_hint="--label")
    name, settings = name or folder.resolve().name, load_optional_settings(config).models
    if name.casefold() in CATALOGUE:
        raise typer.BadParameter(f'"{name}" is the name of a published model. Choose another.', param_hint="--name")
    store = ModelStore(settings.directory)
    store.check_name_is_available(name, replace=replace)
    inherited = (
        read_manifest(folder).model_dump(include={"caveat", "licence", "citation"})
        if (folder / MANIFEST_FILE).exists()
        else {}
    )
    options = {
        "orientation": orientation and orientation.upper(),
        "stripped": stripped,
        "licence": licence,
        "citation": citation,
    }
    with show_progress() as on_progress:
        on_progress(f"Copying and testing {name}")

        from pipelines.inference.results_directory import create_manifest

        labels = {key: value for key, _, value in (pair.rpartition("=") for pair in label or [])}
        fields = inherited | {key: value for key, value in options.items() if value is not None}
        manifest = create_manifest(folder, split_list(channels), labels, name=name, **fields)
        store.add_model(manifest, lambda path, target: shutil.copyfile(folder / path, target), settings.device)
    mapping = ", ".join(
        f"{value} is {mapped.name if mapped else 'left out'}" for value, mapped in manifest.labels.items()
    )
    skull = "skull-stripped" if manifest.stripped else "with the skull"
    print_message(f"Added {name}. It takes {', '.join(manifest.channels)}, {skull}; of its labels, {mapping}.")
