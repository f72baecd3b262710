import json

import pytest
from sqlalchemy import text

from db.database import LATEST_MIGRATION
from db.tables import Base
from db.tables.base import DocumentType
from node.site import Site
from tests.db.test_upgrade import create_stored_site


@pytest.mark.parametrize("format_name", [f"{version:04}" for version in range(1, int(LATEST_MIGRATION) + 1)])
def test_documents_of_each_format_round_trip_unchanged(tmp_path, format_name):
    """A restore and `move-database` read each document and write it back."""
    columns = [
        column
        for table in Base.metadata.sorted_tables
        for column in table.columns
        if isinstance(column.type, DocumentType)
    ]
    with Site.open(create_stored_site(tmp_path, format_name, "")).database.begin_read() as session:
        documents = [
            (column.type.document_class, json.loads(stored_json))
            for column in columns
            for stored_json in session.scalars(text(f"SELECT {column.name} FROM {column.table.name}"))
        ]
    assert documents
    for document_class, stored_json in documents:
        assert document_class.model_validate(stored_json).to_json() == stored_json
