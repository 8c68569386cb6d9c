"""nginx as a TLS proxy on loopback."""

import socket
from contextlib import contextmanager

import trustme

from servers.process import free_port, launch, program, server_folder

_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} ssl http2;
        ssl_certificate server.pem; ssl_certificate_key server.pem;
        location / {{
            proxy_pass {upstream};
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-Proto $scheme;
        }}
    }}
}}
"""


@contextmanager
def tls_proxy(upstream):
    """Yields the https address. Its certificate comes from an authority that nobody trusts."""
    port = free_port()
    with server_folder() as folder:
        certificate = trustme.CA().issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        (folder / "nginx.conf").write_text(_CONFIG.format(port=port, upstream=upstream))
        command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        process = launch(command, folder, lambda: socket.create_connection(("127.0.0.1", port)).close())
        try:
            yield f"https://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()
