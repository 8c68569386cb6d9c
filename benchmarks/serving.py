"""The real command, and a real server on loopback."""

import http.client
import json
import os
import subprocess
import sys
from urllib.parse import urlsplit

FOLDLINE = [sys.executable, "-m", "foldline"]


def command(url, *args):
    return lambda: subprocess.run([*FOLDLINE, *args, "--log", url], check=True, capture_output=True)


def served(stack, url):
    """A function that makes a request over one kept connection, and gives its JSON."""
    options = {"env": os.environ | {"FOLDLINE_TOKEN": "a-token-for-the-benchmark"}, "text": True}
    server = subprocess.Popen(
        [*FOLDLINE, "serve", "--port", "0", "--log", url], stdout=subprocess.PIPE, **options
    )
    stack.enter_context(server)
    stack.callback(server.terminate)
    link = next(word for line in server.stdout for word in line.split() if word.startswith("http://"))
    connection = http.client.HTTPConnection(urlsplit(link).netloc)
    headers = {"Authorization": "Bearer a-token-for-the-benchmark", "Content-Type": "application/json"}

    def request(path, body=None):
        for _ in range(2):  # the server closes a connection that has been idle
            try:
                connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
                response = connection.getresponse()
                break
            except ConnectionError:
                connection.close()
        content = response.read()
        assert response.status == 200, content
        return json.loads(content)

    return request
