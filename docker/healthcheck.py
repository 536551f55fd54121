"""The image's health check. It sees variables and not flags, so set the host, port and TLS files as variables."""

import http.client
import os
import ssl
import sys

host = os.environ.get("TENSORWIRE_HOST") or "127.0.0.1"
host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
port = int(os.environ.get("TENSORWIRE_PORT") or 7470)
if os.environ.get("TENSORWIRE_TLS_CERT"):
    # The certificate names the public host and not this address. Nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection(host, port, timeout=4, context=context)
else:
    connection = http.client.HTTPConnection(host, port, timeout=4)
try:
    connection.request("GET", "/readyz")
    status = connection.getresponse().status
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"no answer from {host}:{port}: {error}")
sys.exit(0 if status == 200 else f"/readyz answered {status}")
