"""pynetdicom's storescp, made to sync the file and its directory before it answers, as the node does."""

from argparse import Namespace
from logging import Logger
from pathlib import Path

from pydicom import Dataset
from pynetdicom import evt
from pynetdicom.apps.common import handle_store
from pynetdicom.apps.storescp import storescp

from node.storage import sync_path


def store_and_sync(event: evt.Event, options: Namespace, logger: Logger) -> Dataset:
    status = handle_store(event, options, logger)
    sync_path(path := Path(options.output_directory, f"MR.{event.request.AffectedSOPInstanceUID}"))
    sync_path(path.parent)
    return status


if __name__ == "__main__":
    storescp.handle_store = store_and_sync
    storescp.main()
