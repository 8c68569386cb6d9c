"""DBOS, which has one instance in a process."""

from dbos import DBOS


def configure_dbos(stack, url):
    """Until the stack closes. The caller declares its workflows, and then calls `DBOS.launch`."""
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR", "sys_db_pool_size": 20})
    stack.callback(DBOS.destroy, destroy_registry=True)
