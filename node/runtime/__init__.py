"""DBOS workflows and queues, worker processes and service start-up."""
