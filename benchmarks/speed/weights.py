"""Networks of the published sizes with random weights, in layouts that their own packages and glionode load."""

from pathlib import Path

from node.models.catalogue import CATALOGUE
from pipelines.inference.results_directory import create_manifest
from tests.support.networks import write_hd_bet_model, write_v2_model

HD_BET_PATCH = (96, 192, 192)


def write_hd_bet_sized(home: Path) -> Path:
    """Where `hd-bet` looks for it, given that HOME."""
    directory = home / "hd-bet_params" / "release_2.0.0"
    write_hd_bet_model(directory, features=(32, 64, 128, 256, 320, 320), patch_size=HD_BET_PATCH)
    CATALOGUE["hd-bet"].manifest.with_hashes(directory).write_json(directory)
    return directory


def write_hd_glio_sized(home: Path) -> Path:
    """In nnU-Net 2's format, since the real one's package does not run with today's torch."""
    directory = write_v2_model(home / "hd-glio", features=(30, 60, 120, 240, 320, 320), patch_size=(128, 128, 128))
    interpolation = CATALOGUE["hd-glio"].manifest.interpolation
    create_manifest(directory, [], {}, name="sized", interpolation=interpolation).with_hashes(directory).write_json(
        directory
    )
    return directory
