"""Counts finished runs and failed nodes in SQLite, with eventsourcing's projection runner.

    python examples/eventsourcing_projection.py sqlite:///orders.db outcomes.db

The runner stores its place with each count, so a second run counts only what is new.
"""

import sys

from eventsourcing.persistence import Tracking
from eventsourcing.projection import Projection, ProjectionRunner
from eventsourcing.sqlite import SQLiteTrackingRecorder

import foldline
from foldline.recorder import Commit, application

OUTCOMES = ("RunCompleted", "NodeFailed", "RunCancelled")


class OutcomesView(SQLiteTrackingRecorder):
    def construct_create_table_statements(self):
        table = "CREATE TABLE IF NOT EXISTS outcomes (thread_id TEXT, outcome TEXT)"
        return [*super().construct_create_table_statements(), table]

    def add(self, rows, tracking):
        with self.datastore.transaction(commit=True) as cursor:
            self._insert_tracking(cursor, tracking)
            cursor.executemany("INSERT INTO outcomes VALUES (?, ?)", rows)

    def counts(self):
        with self.datastore.transaction(commit=False) as cursor:
            cursor.execute("SELECT outcome, COUNT(*) FROM outcomes GROUP BY outcome")
            return dict(map(tuple, cursor.fetchall()))


class Outcomes(Projection[OutcomesView]):
    def process_event(self, commit: Commit, tracking: Tracking):
        rows = [(commit.originator_id, event["type"]) for event in commit.events if event["type"] in OUTCOMES]
        self.view.add(rows, tracking)


def catch_up(log, database):
    env = {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": database}
    with ProjectionRunner(
        application_class=application(log), projection_class=Outcomes, view_class=OutcomesView, env=env
    ) as runner:
        runner.wait(runner.app.recorder.max_notification_id(), timeout=60)  # or runner.run_forever()
        return runner.view.counts()


if __name__ == "__main__":
    with foldline.connect(sys.argv[1], create=False) as log:
        print(catch_up(log, sys.argv[2]))
