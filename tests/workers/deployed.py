"""What a worker process imports."""

import os

from workers.depot import Depot

graph = Depot(os.environ["DEPOT_LOG"], os.environ["DEPOT_FOLDER"], float(os.environ["DEPOT_LEASE"])).graph

if broker := os.environ.get("DEPOT_BROKER"):
    from celery import Celery

    from foldline.celery import register

    app = Celery(broker=broker)
    register(app, graph, queue="depot", sweep=float(os.environ["DEPOT_SWEEP"]))
