"""Site setup, users, backup, retention, erasure and data set export."""
