"""Both transports under the server's own TLS, and behind a real nginx."""

import socket
import ssl
import subprocess
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import trustme

import tensorwire as tw
from outside import program
from servers import serve
from sharing.members import command, until

TOKEN = "secret"
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    map $http_upgrade $connection_upgrade {{ default upgrade; '' close; }}
    server {{
        listen 127.0.0.1:{http};
        listen 127.0.0.1:{https} ssl;
        ssl_certificate {files.cert};
        ssl_certificate_key {files.key};
        location /plain/ {{ proxy_pass {url}/; }}
        location /upgrading/ {{
            proxy_pass {url}/;
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection $connection_upgrade;
        }}
    }}
}}
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    files = SimpleNamespace(ca=folder / "ca.pem", cert=folder / "cert.pem", key=folder / "key.pem")
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(files.ca)
    issued.cert_chain_pems[0].write_to_path(files.cert)
    issued.private_key_pem.write_to_path(files.key)
    return files


@pytest.fixture(scope="module")
def secure(files, place):
    with serve("--token", TOKEN, "--tls-cert", files.cert, "--tls-key", files.key, places=place) as running:
        yield running


@pytest.fixture(scope="module")
def nginx(files, team_server, tmp_path_factory):
    """Its URL for each scheme. Under /plain it has the default settings, and under /upgrading it passes upgrades on."""
    folder = tmp_path_factory.mktemp("nginx")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = {"http": first.getsockname()[1], "https": second.getsockname()[1]}
    (folder / "nginx.conf").write_text(NGINX.format(url=team_server[0].url, files=files, **ports))
    with subprocess.Popen([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)  # written once it listens
            assert process.poll() is None
            yield {scheme: f"{scheme}://127.0.0.1:{port}" for scheme, port in ports.items()}
        finally:
            process.kill()


def work():
    """Many small ops, a failure, and more data each way than a proxy's or a socket's buffers hold."""
    data = np.random.default_rng(0).integers(0, 1 << 30, 3 << 20, dtype=np.int32)
    x, count = tw.asarray(data), tw.asarray(0)
    for _ in range(3000):
        count += 1
    np.testing.assert_array_equal((x + count).numpy(), data + 3000)
    with pytest.raises(tw.LinAlgError):
        tw.linalg.inv(tw.zeros((2, 2))).numpy()
    assert count.item() == 3000


@pytest.mark.parametrize(("asked", "used"), [("auto", "stream"), ("http", "http")])
def test_tls(secure, files, asked, used):
    assert secure.url.startswith("https://")
    with tw.connect(secure.url, TOKEN, asked, ca_file=files.ca) as session:
        work()
        assert session.transport == used
    with pytest.raises(tw.AuthenticationError):
        tw.connect(secure.url, "wrong", asked, ca_file=files.ca)


def test_the_authority_may_come_from_a_variable(secure, files, monkeypatch):
    assert "as 'default'" in command("status", secure.url, "--token", TOKEN, TENSORWIRE_CA_FILE=files.ca).stdout
    monkeypatch.setenv("TENSORWIRE_CA_FILE", str(files.ca))
    with tw.connect(secure.url, TOKEN):
        assert tw.asarray(1).item() == 1


def test_a_certificate_is_checked(secure, files):
    with pytest.raises(tw.UnavailableError, match="certificate verify failed"):
        tw.connect(secure.url, TOKEN)
    with pytest.raises(tw.UnavailableError, match="not valid for 'localhost'"):
        tw.connect(secure.url.replace("127.0.0.1", "localhost"), TOKEN, ca_file=files.ca)
    with pytest.raises(tw.UnavailableError):
        tw.connect(secure.url.replace("https", "http"), TOKEN)


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(("prefix", "used"), [("upgrading", "stream"), ("plain", "http")])
def test_behind_nginx(team, nginx, files, scheme, prefix, used):
    url, token = f"{nginx[scheme]}/{prefix}", team.add("vision").token
    with tw.connect(url, token, ca_file=files.ca) as session:
        work()
        assert session.transport == used
    with pytest.raises(tw.AuthenticationError):
        tw.connect(url, "wrong", ca_file=files.ca)


def test_insisting_on_the_stream_names_the_proxy_and_leaves_no_session(team, nginx):
    vision = team.add("vision")
    vision.connect().close()  # a worker that is still starting would list the session as closing
    with pytest.raises(tw.ProtocolError, match="proxy may have removed"):
        tw.connect(f"{nginx['http']}/plain", vision.token, "stream")
    assert vision.status()["sessions"] == []


def test_a_page_behind_nginx_needs_its_host_passed_on(team, nginx, files):
    headers = {"Authorization": f"Bearer {team.add('vision').token}", "Origin": nginx["https"]}
    trust = ssl.create_default_context(cafile=files.ca)
    with httpx.Client(base_url=nginx["https"], headers=headers, verify=trust) as http:
        assert http.post("/upgrading/v1/sessions").status_code == 200
        assert "a proxy must pass the Host header on" in http.post("/plain/v1/sessions").json()["error"]["message"]
