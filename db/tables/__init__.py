"""The tables. Change them only together with a migration."""

from db.tables.access import AuditEntry, Token, User
from db.tables.base import Base, utc_now
from db.tables.commitments import Commitment
from db.tables.exams import Exam, Instance, Patient, Rejection, Series
from db.tables.followup import Alignment, Assessment, Comparison, Event, Prior, Remeasurement, Search
from db.tables.operations import SERVE_PROCESS, Alert, Worker
from db.tables.results import Delivery, LabelVolume, Output, Proposal, Result
