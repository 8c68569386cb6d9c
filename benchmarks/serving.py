"""The real command, and a real server on loopback."""

import http.client
import json
import subprocess
import sys
from urllib.parse import urlsplit

FOLDLINE = [sys.executable, "-m", "foldline"]
TOKEN = "a-token-for-the-benchmark"


def command(bench, url, *args):
    """A function that runs the command, and gives its output."""

    def run():
        done = subprocess.run([*FOLDLINE, *args, "--log", url], capture_output=True, env=bench.environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def served(bench, stack, url, *graphs):
    """A function that makes a request over one kept connection, and gives its JSON."""
    options = {"env": bench.environment | {"FOLDLINE_TOKEN": TOKEN}, "text": True}
    server = subprocess.Popen(
        [*FOLDLINE, "serve", *graphs, "--port", "0", "--log", url], stdout=subprocess.PIPE, **options
    )
    stack.enter_context(server)
    stack.callback(server.terminate)
    link = next(word for line in server.stdout for word in line.split() if word.startswith("http://"))
    connection = http.client.HTTPConnection(urlsplit(link).netloc)

    def request(path, body=None, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        for _ in range(2):  # the server closes a connection that has been idle
            try:
                connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
                response = connection.getresponse()
                break
            except ConnectionError:
                connection.close()
        content = response.read()
        assert response.status in (200, 202), content
        return json.loads(content)

    return request
