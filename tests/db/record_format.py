"""Records a small site as SQL in the current format, with its expected views: python -m tests.db.record_format"""

import json
import tempfile
from datetime import date
from pathlib import Path
from unittest.mock import patch

import numpy as np
from sqlalchemy import Boolean

from db.database import LATEST_MIGRATION
from db.states import UserRole
from db.tables import Base
from node.admin.users import add_user, list_users
from node.records.views.listings import list_exam_rows, load_volume_history
from node.review import merges
from node.review.events import add_event, parse_event
from pipelines.vocabulary import Role
from tests.support.stepped import SteppedNode

FORMATS = Path(__file__).with_name("formats")


def snapshot_site(site):
    rows = load_volume_history(site, "007", None).rows
    volumes = [{key: value for key, value in row.items() if key != "folder"} for row in rows]
    user_names = [user.name for user in list_users(site)]
    content = {"volumes": volumes, "exams": list_exam_rows(site, 9, None), "users": user_names}
    return json.loads(json.dumps(content, default=str))


def generate_insert_statements(site):
    def format_literal(column, value):
        if value is None or isinstance(value, bytes):  # the engines share no literal for bytes
            return "NULL"
        return (
            str(bool(value)).lower() if isinstance(column.type, Boolean) else "'" + str(value).replace("'", "''") + "'"
        )

    with site.database.engine.connect() as connection:
        for table in Base.metadata.sorted_tables:
            column_names = ", ".join(f'"{column.name}"' for column in table.columns)
            rows = connection.exec_driver_sql(f"SELECT {column_names} FROM {table.name} ORDER BY rowid").all()
            for row in rows[:2] if table.name == "instances" else rows:
                values = ", ".join(map(format_literal, table.columns, row, strict=True))
                yield f"INSERT INTO {table.name} ({column_names}) VALUES ({values});\n"


def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        patch("node.stages.followup.alignment.align_visits", lambda *_: np.eye(4)),
    ):
        node = SteppedNode(Path(directory), 1)
        node.run_until_idle(node.scan_visit("2025-01-29", (5, 2, 2), PatientID="007"))
        node.run_until_idle(node.scan_visit("2025-04-23", (6, 2, 2), roles=(Role.T1C, Role.FLAIR), PatientID="TEMP"))
        merges.merge_patients(node.site, ("TEMP", None), ("007", None), force=False)
        add_event(node.site, 1, parse_event(date(2025, 1, 1), "radiotherapy-end", ""))
        add_user(node.site, "reader", UserRole.REVIEWER, "a long enough password")
        node.run_until_idle()
        node.receive_images(node.scan_visit("2025-06-18", (6, 2, 2), PatientID="007"))
        node.take_due_tasks()
        (FORMATS / f"{LATEST_MIGRATION}.sql").write_text("".join(generate_insert_statements(node.site)))
        (FORMATS / f"{LATEST_MIGRATION}.json").write_text(json.dumps(snapshot_site(node.site), indent=1) + "\n")


if __name__ == "__main__":
    main()
